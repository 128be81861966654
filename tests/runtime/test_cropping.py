from contextlib import ExitStack

import numpy as np
import pytest

import kvpass
from kvpass.runtime.cache.history import HostCopy
from kvpass.runtime.device.engine import Engine
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, logits_in_phases, random_ids, reference_logits

SLOTS = 3
PLACEMENTS = [
    {},
    {"devices": 2},
    pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
    pytest.param({"no_kernels": True}, marks=pytest.mark.full),
]


@pytest.mark.parametrize(("drop", "tokens_run"), [(17, 1), (100, 301)])
def test_only_a_crop_to_pages_that_were_lost_runs_tokens_again(long_mixed, compiled, calls, drop, tokens_run):
    ids = random_ids(400)
    with kvpass.load(compiled(long_mixed), max_sequences=2, context=1000) as model:
        sequence, other = model.new_sequence(), model.new_sequence()
        sequence.extend(ids)
        other.extend(random_ids(1000, seed=1))  # takes all that the first has let go
        calls.clear()
        sequence.drop(drop)
        logits = sequence.extend([ids[len(sequence)]])
    assert sum(map(len, calls)) == tokens_run
    expected = reference_logits(load_reference(long_mixed), ids)[400 - drop]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_an_interrupted_call_that_slid_the_window_changes_nothing(long_mixed, compiled, monkeypatch):
    forward, ids = Engine.forward, random_ids(200)

    def interrupted(engine, inputs):
        if inputs.indices[0] > 1000:
            raise KeyboardInterrupt
        return forward(engine, inputs)

    with kvpass.load(compiled(long_mixed)) as model:
        sequence = model.new_sequence()
        sequence.extend(ids[:-1])
        used = model.cache_bytes_used
        monkeypatch.setattr(Engine, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sequence.extend(random_ids(1500, seed=1))
        logits = sequence.extend(ids[-1:])
        assert model.cache_bytes_used == used
    expected = reference_logits(load_reference(long_mixed), ids)[-1]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


@pytest.mark.parametrize("options", PLACEMENTS, ids=str)
def test_a_reused_page_shows_nothing_of_its_last_user(mixed, compiled, options):
    """Not even of one that overflowed: a weight of 0 does not hide a NaN."""
    ids = random_ids(42)
    with kvpass.load(compiled(mixed, max_sequences=SLOTS, **options)) as model:
        with ExitStack() as stack:
            for _ in range(SLOTS):
                sequence, store = stack.enter_context(model.new_sequence()), model.cache.store
                layers = [
                    {part: np.full(shape, np.nan) for part, shape in store.shapes(layer, 96).items()}
                    for layer in store.layers
                ]
                sequence.history.load(HostCopy([0] * 96, 0, layers))
        logits = logits_in_phases(model, ids, prefill=1)
    np.testing.assert_allclose(logits, reference_logits(load_reference(mixed), ids), rtol=0, atol=TINY_BOUND)
