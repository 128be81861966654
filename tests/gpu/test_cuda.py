"""CUDA modules on IREE's own driver, over the stand-in for NVIDIA's, against transformers."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import safetensors.torch
import torch

import kvpass
from kvpass.runtime.device.batch import Inputs
from support.commands import run_tool
from support.cuda_kernels import DECODING, kernels_in, projections
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.quantised import CHECKPOINTS, dequantised
from support.simulated_cuda import TOOL, read_log, simulated
from support.texts import greedy
from support.tiny_models import edit_config, load_reference, logits_in_phases, random_ids, reference_logits

full = pytest.mark.full
PORTABLE = {"arch": "sm_75"}  # too old for CUDA's own kernels
BF16, F16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
NINE_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 1}


def family(tiny, name, **changes):
    return tiny(FAMILIES[name][0], **FAMILIES[name][1] | changes)


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def assert_matches_in_every_phase(artifact, reference):
    """Prefill, a later chunk and decode; then a fork, and a batch of both branches and a third sequence."""
    ids, reference = random_ids(46), load_reference(reference)
    with kvpass.load(artifact, max_sequences=3) as model:
        assert_close(logits_in_phases(model, ids, 33, 9), reference_logits(reference, ids))
        first, third = model.new_sequence(), model.new_sequence()
        first.extend(ids[:13])
        third.extend(ids[20:23])
        second = first.fork()
        assert_close(second.extend([7, 8]), reference_logits(reference, [*ids[:13], 7, 8])[-1])
        texts = [[*ids[:13], 1], [*ids[:13], 7, 8, 2], [*ids[20:23], 3]]
        logits = model.step([first, second, third], [each[-1] for each in texts])
        assert_close(logits, [reference_logits(reference, each)[-1] for each in texts])


def calls_in(log, action):
    """The lines that `action` adds to the driver's log."""
    before = len(read_log(log))
    action()
    return read_log(log)[before:]


@pytest.fixture
def plain(tiny, on_cuda):
    return on_cuda(tiny())


@pytest.fixture
def on_two_cards(tiny, on_cuda):
    return on_cuda(tiny(**NINE_HEADS), devices=2)


@pytest.mark.parametrize("card", ["sm_80", "sm_86"])
def test_a_plain_model(tiny, plain, card):
    with simulated(arch=card, backwards=1 if card == "sm_86" else ""):
        assert_matches_in_every_phase(plain, tiny())


@pytest.mark.parametrize("card", ["sm_80", "sm_86"])
def test_nine_heads_on_two_cards(tiny, on_two_cards, tmp_path, card):
    with simulated(arch=card, log=tmp_path / "log"):
        assert_matches_in_every_phase(on_two_cards, tiny(**NINE_HEADS))
    kernels = [fields for name, fields in read_log(tmp_path / "log") if name == "kernel"]
    assert {each["card"] for each in kernels if each["name"].startswith("attend")} == {"0", "1"}
    # Each has its own shared memory, and not the sum of all the kernels'.
    assert {each["shared"] for each in kernels if each["name"].startswith("embedding")} == {"0"}


def kernels_on_both_cards(artifact, reference, log, first="sm_80"):
    """The second runs blocks and a graph's nodes backwards."""
    for card, backwards in ((first, ""), ("sm_86", 1)):
        with simulated(arch=card, backwards=backwards, log=log):
            assert_matches_in_every_phase(artifact, reference)
    return set(kernels_in(log))


OWN = projections("bf16") | DECODING | {"embedding"}
PORTABLE_ATTENTION = {"portable write_cache", "portable attend"}
ALL_PORTABLE = PORTABLE_ATTENTION | {"portable linear", "portable embedding"}
# A family, changes to its config, the export's options, and the kernels that must run it.
KINDS = {
    "plain": ("llama", BF16, {}, OWN),
    "on an older card": ("llama", F16, PORTABLE, ALL_PORTABLE),
    "windowed": ("gemma2", BF16, {}, OWN),
    # transformers keeps its router in f32.
    "latent": ("deepseek_v3", BF16, {}, OWN - DECODING | PORTABLE_ATTENTION | {"portable linear"}),
    "experts": ("mixtral", F16, {}, projections("f16") | DECODING | {"embedding"}),
    "hybrid": ("qwen3_5", BF16, {}, OWN),
    "9 and 3 heads": ("llama", BF16 | NINE_HEADS, {"devices": 2}, OWN),
    "by layers": ("llama", BF16, {"devices": 2, "split": "layers"}, OWN),
    "by tokens": ("mistral", BF16, {"devices": 2, "split": "tokens", "kv_repeat": 1}, OWN),
}


@full
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_model(tiny, on_cuda, tmp_path, kind):
    name, config, options, kernels = KINDS[kind]
    checkpoint, log = family(tiny, name, **config), tmp_path / "log"
    artifact = on_cuda(checkpoint, **options)
    assert kernels_on_both_cards(artifact, checkpoint, log, options.get("arch", "sm_80")) == kernels
    assert any(name == "cuGraphLaunch" for name, _ in read_log(log)) != ("devices" in options)


@full
@pytest.mark.parametrize(
    ("name", "kernels"),
    [("awq", projections("4bit")), ("gptq4-ordered", {"portable linear"})],
    ids=["own", "portable"],
)
def test_int4(on_cuda, tmp_path, name, kernels):
    artifact, reference = on_cuda(CHECKPOINTS / name), dequantised(name, tmp_path)
    assert kernels <= kernels_on_both_cards(artifact, reference, tmp_path / "log")


@pytest.mark.parametrize("is_greedy", [True, False])
def test_a_decode_step_is_one_graph_launch_and_one_copy_back(tiny, plain, tmp_path, is_greedy):
    log, prompt = tmp_path / "log", random_ids(5)
    with simulated(log=log), kvpass.load(plain) as model:
        answer = model.generate(prompt, max_tokens=8, temperature=0 if is_greedy else 1)
        ids = [next(answer).id, next(answer).id]
        calls = calls_in(log, lambda: ids.append(next(answer).id))
    waits = ("cuCtxSetCurrent", "cuEventRecord", "cuEventSynchronize")
    assert [name for name, _ in calls if name.startswith("cu") and name not in waits] == ["cuGraphLaunch"]
    copies = [
        tuple(fields.values()) for name, fields in calls if name == "copy" and "host" in fields.values()
    ]
    assert copies == [("host", "card0", "320"), ("card0", "host", "8" if is_greedy else "404")]
    assert not is_greedy or ids == greedy(tiny(), prompt, 3)


def test_a_step_gives_logits_that_the_next_does_not_overwrite(tiny, plain):
    with kvpass.load(plain) as model, model.new_sequence() as sequence:
        logits = [sequence.extend([token]) for token in (4, 5)]
    assert_close(logits, reference_logits(load_reference(tiny()), [4, 5]))


@pytest.mark.parametrize("artifact", ["plain", "on_two_cards"])
def test_each_call_on_a_new_thread(request, tiny, tmp_path, artifact):
    def on_new_thread(function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    folder, ids = request.getfixturevalue(artifact), random_ids(9)
    with simulated(log=tmp_path / "log"):
        model = on_new_thread(kvpass.load, folder)
        sequence = on_new_thread(model.new_sequence)
        on_new_thread(sequence.extend, ids[:-1])
        on_new_thread(sequence.save, tmp_path / "saved")
        logits = on_new_thread(sequence.extend, ids[-1:])
        on_new_thread(model.close)
        dropped = [kvpass.load(folder)]
        on_new_thread(lambda: (dropped.clear(), gc.collect()))
    checkpoint = tiny() if artifact == "plain" else tiny(**NINE_HEADS)
    assert_close(logits, reference_logits(load_reference(checkpoint), ids)[-1])
    names = [name for name, _ in read_log(tmp_path / "log")]
    allocations, frees = (sum(word in name for name in names) for word in ("Alloc", "Free"))
    assert "error" not in names and allocations == frees


def test_a_host_with_only_the_versioned_library(tiny, plain):
    command = [TOOL, "--no-link", sys.executable, "-m", "kvpass", "generate", plain, "--prompt-ids", 1, 2, 3]
    done = run_tool("python", *command, "--max-tokens", 4)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == list(map(str, greedy(tiny(), [1, 2, 3], 4)))


def test_stock_tools(tiny, plain):
    tool = f"{sys.prefix}/bin/iree-run-module"
    done = run_tool("python", TOOL, tool, "--flagfile=prefill.flags", cwd=plain)
    logits = done.stdout.partition("xf32=")[2].strip("[]\n").split()
    assert_close(np.array(logits, float), reference_logits(load_reference(tiny()), range(64))[-1])


def test_two_devices_on_one_card_and_in_either_order(tiny, on_two_cards):
    for cards in (["cuda://1", "cuda://1"], ["cuda://2", "cuda://0"]):
        with simulated(cards=3), kvpass.load(on_two_cards, device=cards) as model:
            ids = [token.id for token in model.generate([1, 2, 3], max_tokens=4)]
        assert ids == greedy(tiny(**NINE_HEADS), [1, 2, 3], 4)


@pytest.mark.parametrize(
    ("settings", "sizes", "message"),
    [
        ({"cards": 1}, {}, "for 2 devices, but cuda finds 1"),
        ({"memory": 1}, {"cache_memory": "2GiB"}, "too little memory"),
        ({"memory": 80}, {"cache_memory": "17GiB"}, "kernels cannot reach"),
    ],
)
def test_refusals_at_load(on_two_cards, settings, sizes, message):
    with simulated(**settings), pytest.raises(kvpass.KVPassError, match=message):
        kvpass.load(on_two_cards, **sizes)


@full
@pytest.mark.parametrize("kernels", [{}, PORTABLE], ids=str)
def test_more_rows_for_experts_than_a_grid_has_in_y(tiny, on_cuda, kernels):
    """A whole chunk of 512 tokens, each of which chooses 130 experts."""
    sizes = {
        "hidden_size": 12,
        "intermediate_size": 4,
        "num_hidden_layers": 1,
        "max_position_embeddings": 512,
    }
    checkpoint = tiny("mixtral", num_local_experts=130, num_experts_per_tok=130, dtype=torch.float16, **sizes)
    ids = random_ids(512)
    with kvpass.load(on_cuda(checkpoint, **kernels)) as model, model.new_sequence() as sequence:
        assert model.cache.chunk_tokens >= len(ids)
        logits = sequence.extend(ids, all_logits=True)
    assert_close(logits, reference_logits(load_reference(checkpoint), ids))


@full
@pytest.mark.parametrize("options", [{"kv_dtype": "f16"}, {"kv_dtype": "int8"} | PORTABLE], ids=str)
def test_the_last_page_of_a_pool_of_15_gib(tiny, on_cuda, options):
    """It is mapped lazily. A wrapped offset would read what it wrote, so the page is read back too."""
    prompt = Inputs(random_ids(9), [0] * 9, range(9), range(9), [8])
    with kvpass.load(on_cuda(tiny(num_hidden_layers=1), **options), cache_memory="15GiB") as model:
        engine, results = model._engine, []
        (pages,) = engine._failures.sizes.pages
        assert model.cache_bytes[0] > 14.9 * 2**30
        for page in (pages - 1, 0):
            engine.write_table(0, [[page]])
            logits = [engine.forward(prompt), engine.forward(Inputs([5], [0], [9], [9], [0]))]
            results.append((np.array(logits), engine.read_page(0, page).tobytes()))
    assert np.isfinite(results[0][0]).all() and any(results[0][1])
    assert np.array_equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]


@full
@pytest.mark.parametrize("kernels", [{}, PORTABLE], ids=str)
def test_the_last_experts_of_a_weight_above_2_gib(tiny, on_cuda, kernels):
    """Four experts follow 1,096 of zeros. Two of the four always score above zero, so no other is chosen."""
    sizes = {"hidden_size": 768, "intermediate_size": 672, "num_hidden_layers": 1, "dtype": torch.bfloat16}
    few, experts, block = (
        tiny("mixtral", num_local_experts=4, **sizes),
        1100,
        "model.layers.0.block_sparse_moe",
    )

    def save(folder, count):
        tensors = safetensors.torch.load_file(few / "model.safetensors")
        router = tensors[f"{block}.gate.weight"][:2]
        tensors[f"{block}.gate.weight"] = torch.cat([router.new_zeros(count - 4, 768), router, -router])
        for part in ("w1", "w2", "w3"):
            own = [tensors.pop(f"{block}.experts.{at}.{part}.weight") for at in range(4)]
            zeros = torch.from_numpy(np.zeros((count - 4, *own[0].shape), np.int16)).view(torch.bfloat16)
            tensors |= {f"{block}.experts.{at}.{part}.weight": each for at, each in enumerate([*zeros, *own])}
        folder.mkdir()
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_bytes((few / "config.json").read_bytes())
        edit_config(folder, num_local_experts=count)
        return folder

    assert (experts - 4) * 2 * 768 * 672 * 2 > 2**31
    ids = random_ids(6)
    with TemporaryDirectory() as name:  # of 6 GiB, which pytest would keep
        expected = reference_logits(load_reference(save(Path(name, "few"), 4)), ids)
        many, options = save(Path(name, "many"), experts), {"target": "cuda", "kv_dtype": "f32", **kernels}
        with kvpass.load(kvpass.export_model(many, Path(name, "artifact"), **options)) as model:
            assert_close(logits_in_phases(model, ids, 3, 2), expected)
