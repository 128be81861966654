import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import kvpass
from kvpass.runtime.engine import Engine
from support.matching import TINY_BOUND
from support.tiny_models import VOCABULARY, load_reference, logits_in_phases, random_ids, reference_logits

CONTEXT, SLOTS = 96, 3
PLACEMENTS = [
    {},
    {"devices": 2},
    pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
    pytest.param({"no_kernels": True}, marks=pytest.mark.full),
]
slots, seeds = st.integers(0, SLOTS - 1), st.integers(0, 1000)


class Sequences(RuleBasedStateMachine):
    """Each sequence must behave like the plain list of tokens beside it."""

    def __init__(self, model, reference):
        super().__init__()
        self.model, self.reference = model, reference
        self.sequences = [model.new_sequence() for _ in range(SLOTS)]
        self.texts = [[] for _ in range(SLOTS)]

    def check(self, logits, slot):
        expected = reference_logits(self.reference, self.texts[slot])[-len(logits) :]
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)

    @rule(slot=slots, count=st.sampled_from([1, 2, 7, 17, 18, 25, 41]), seed=seeds)
    def extend(self, slot, count, seed):
        ids = random_ids(count, seed)
        if len(self.texts[slot]) + count > CONTEXT:
            with pytest.raises(kvpass.KVPassError, match="is full"):
                self.sequences[slot].extend(ids)
        else:
            self.texts[slot] += ids
            self.check(self.sequences[slot].extend(ids, all_logits=True), slot)

    @rule(chosen=st.lists(slots, min_size=1, unique=True), token=st.integers(0, VOCABULARY - SLOTS))
    def step(self, chosen, token):
        if chosen := [slot for slot in chosen if len(self.texts[slot]) < CONTEXT]:
            rows = self.model.step([self.sequences[slot] for slot in chosen], [token + s for s in chosen])
            for slot, row in zip(chosen, rows, strict=True):
                self.texts[slot].append(token + slot)
                self.check(row[None], slot)

    @rule(slot=slots, count=st.sampled_from([0, 1, 5, 16, 17, 18, 19, 30]))
    def drop(self, slot, count):
        if count > len(self.texts[slot]):
            with pytest.raises(kvpass.KVPassError, match="tokens to drop"):
                self.sequences[slot].drop(count)
        else:
            self.sequences[slot].drop(count)
            del self.texts[slot][len(self.texts[slot]) - count :]

    @rule(slot=slots, share=st.floats(0, 1))
    def truncate(self, slot, share):
        keep = round(share * len(self.texts[slot]))
        self.sequences[slot].truncate(keep)
        del self.texts[slot][keep:]

    @rule(slot=slots)
    def replace(self, slot):
        self.sequences[slot].close()
        self.sequences[slot], self.texts[slot] = self.model.new_sequence(), []

    @invariant()
    def lengths_agree(self):
        assert list(map(len, self.sequences)) == list(map(len, self.texts))

    def teardown(self):
        for sequence in self.sequences:
            sequence.close()


@pytest.mark.parametrize("options", PLACEMENTS, ids=str)
def test_any_mix_of_extending_cropping_and_stepping(mixed, compiled, options):
    settings = hypothesis.settings(
        max_examples=8, stateful_step_count=50, deadline=None, derandomize=True, database=None
    )
    reference = load_reference(mixed)
    with kvpass.load(compiled(mixed, max_sequences=SLOTS, **options)) as model:
        run_state_machine_as_test(lambda: Sequences(model, reference), settings=settings)


@pytest.mark.parametrize(("drops", "tokens_run"), [([17], 1), ([18], 43), ([10, 10], 41)], ids=str)
def test_only_a_crop_beyond_the_rings_slack_runs_tokens_again(mixed, compiled, calls, drops, tokens_run):
    ids = random_ids(60)
    with kvpass.load(compiled(mixed, max_sequences=SLOTS)) as model:
        sequence = model.new_sequence()
        sequence.extend(ids)
        for count in drops:
            calls.clear()
            sequence.drop(count)
            logits = sequence.extend([ids[len(sequence)]])
            sequence.drop(1)
    assert sum(map(len, calls)) == tokens_run
    expected = reference_logits(load_reference(mixed), ids)[60 - sum(drops)]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_an_interrupted_call_that_went_round_the_ring_changes_nothing(mixed, compiled, monkeypatch):
    forward, ids = Engine.forward, random_ids(20)

    def interrupted(engine, tokens, slots, indices, *others):
        if indices[0] > 50:
            raise KeyboardInterrupt
        return forward(engine, tokens, slots, indices, *others)

    with kvpass.load(compiled(mixed, max_sequences=SLOTS)) as model:
        sequence = model.new_sequence()
        sequence.extend(ids[:-1])
        monkeypatch.setattr(Engine, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sequence.extend(random_ids(60, seed=1))
        logits = sequence.extend(ids[-1:])
    np.testing.assert_allclose(
        logits, reference_logits(load_reference(mixed), ids)[-1], rtol=0, atol=TINY_BOUND
    )


@pytest.mark.parametrize("options", PLACEMENTS, ids=str)
def test_a_reused_slot_shows_nothing_of_its_last_user(mixed, compiled, options):
    """Not even of one that overflowed: a weight of 0 does not hide a NaN."""
    ids = random_ids(42)
    with kvpass.load(compiled(mixed, max_sequences=SLOTS, **options)) as model:
        for slot, layer in itertools.product(range(SLOTS), model._store.layers):
            shapes = model._store.shapes(layer, CONTEXT)
            model._store.write(
                slot, layer, 0, {part: np.full(shape, np.nan) for part, shape in shapes.items()}
            )
        logits = logits_in_phases(model, ids, prefill=1)
    np.testing.assert_allclose(logits, reference_logits(load_reference(mixed), ids), rtol=0, atol=TINY_BOUND)
