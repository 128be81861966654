"""Every back end follows its page tables, and is not affected by what the other rows of a pool hold."""

import os
import random

import numpy as np
import pytest

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.cache_spec import ceil_div
from kvpass.cache_types import STORAGE, encode
from kvpass.errors import KVPassError
from kvpass.runtime.device.batch import Inputs
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.gpus import Gpus
from kvpass.runtime.device.sizes import Sizes
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, random_ids, reference_logits, save_tiny_model

WINDOW, CONTEXT, SLOT, PAGES = 8, 200, 1, 7
CALLS = [1, 1, 61, 1, 1, 6, 1, 1, 60, 1, 65, 1]


@pytest.fixture(scope="module")
def sliding_and_full(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("model"),
        "qwen2",
        sliding_window=WINDOW,
        use_sliding_window=True,
        layer_types=["sliding_attention", "full_attention"],
        max_position_embeddings=400,
    )


def logits_over(folder, ids, byte, shuffle):
    """With every byte of a free page set to `byte`. A page that leaves the window is free."""
    manifest = read_manifest(folder)
    engine = Engine(folder, manifest, Sizes(CONTEXT, 2, [PAGES] * len(manifest.pools)), 1, [])
    orders = [list(range(PAGES)) for _ in manifest.pools]
    for order in orders:
        shuffle(order)

    def fill(pool, pages):
        for number, tensor in enumerate(manifest.caches):
            for page in pages if tensor.pool == pool else ():
                engine.write_page(
                    number, page, np.full(tensor.byte_size, byte, np.uint8).view(STORAGE[tensor.dtype])
                )

    for number, order in enumerate(orders):
        fill(number, order)
    logits, start = [], 0
    for count in CALLS:
        tables = []
        for number, (pool, order) in enumerate(zip(manifest.pools, orders, strict=True)):
            freed = max(start + 1 - pool.window, 0) // pool.page_tokens if pool.window else 0
            fill(number, order[:freed])
            tables.append([order[-1]] * freed + order[freed : ceil_div(start + count, pool.page_tokens)])
        engine.write_table(SLOT, tables)
        indices = list(range(start, start + count))
        inputs = Inputs(ids[start : start + count], [SLOT] * count, indices, indices, list(range(count)))
        logits.append(engine.forward(inputs))
        start += count
    return np.concatenate(logits)


INT8_BY_TOKENS = {"devices": 2, "split": "tokens", "kv_dtype": "int8"}


BACK_ENDS = {"kernels": {}, "generated": {"no_kernels": True}, "vulkan": {"target": "vulkan"}}
IN_INT8 = ["kernels", *(pytest.param(each, marks=pytest.mark.full) for each in ("generated", "vulkan"))]


@pytest.fixture(params=BACK_ENDS)
def back_end(request):
    if request.param == "vulkan":
        try:
            Gpus("vulkan", 1, [])
        except KVPassError as error:
            (pytest.fail if os.environ.get("KVPASS_REQUIRE_VULKAN") else pytest.skip)(str(error))
    return BACK_ENDS[request.param]


def logits_among_nans(folder, ids):
    logits = logits_over(folder, ids, 0xFF, random.Random(0).shuffle)
    assert np.array_equal(logits, logits_over(folder, ids, 0, list.sort))
    return logits


def test_shuffled_pages_in_a_pool_of_nans(compiled, sliding_and_full, back_end):
    ids = random_ids(sum(CALLS))
    logits = logits_among_nans(compiled(sliding_and_full, **back_end), ids)
    assert np.abs(logits - reference_logits(load_reference(sliding_and_full), ids)).max() < TINY_BOUND


@pytest.mark.parametrize("back_end", IN_INT8, indirect=True)
def test_shuffled_int8_pages_split_by_tokens(compiled, sliding_and_full, back_end):
    folder = compiled(sliding_and_full, **back_end, **INT8_BY_TOKENS)
    assert np.isfinite(logits_among_nans(folder, random_ids(sum(CALLS)))).all()


@pytest.mark.parametrize("back_end", IN_INT8, indirect=True)
def test_int8_is_rounded_as_the_reference_rounds_it(compiled, sliding_and_full, back_end):
    def first_layer(**placement):
        with kvpass.load(compiled(sliding_and_full, **back_end, **placement)) as model:
            sequence = model.new_sequence()
            sequence.extend(random_ids(70))
            return model.cache.store.read(sequence.history.slot, 0, range(70))

    exact, rounded = first_layer(), first_layer(**INT8_BY_TOKENS, activations="f32")
    for part, stored in rounded.items():
        np.testing.assert_array_equal(stored, encode(exact[part], "int8"))
