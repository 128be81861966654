"""Any mix of operations, in a pool small enough to evict, against transformers."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import kvpass
from kvpass.cache_spec import bytes_per_device
from support.matching import TINY_BOUND
from support.tiny_models import VOCABULARY, load_reference, random_ids, reference_logits

CONTEXT, SEQUENCES, PAGES = 330, 3, 8
places, seeds = st.integers(0, SEQUENCES - 1), st.integers(0, 2)


class Sequences(RuleBasedStateMachine):
    """Each sequence must behave like the plain list of tokens beside it. A full pool must change nothing."""

    def __init__(self, model, reference, file, seen):
        super().__init__()
        self.model, self.reference, self.file, self.seen = model, reference, file, seen
        self.sequences = [model.new_sequence() for _ in range(SEQUENCES)]
        self.texts = [[] for _ in range(SEQUENCES)]

    def attempt(self, name, work):
        try:
            result = work()
        except kvpass.KVPassError as error:
            assert "no free page" in str(error)
            name, result = "refusal", None
        self.seen.add(name)
        return result

    def check(self, logits, text):
        expected = reference_logits(self.reference, text)[-len(logits) :]
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)

    def put(self, at, sequence, text):
        if sequence is not None:
            self.sequences[at].close()
            self.sequences[at], self.texts[at] = sequence, list(text)

    @rule(at=places, count=st.sampled_from([130, 1, 7, 200, 18, 64, 63]), seed=seeds)
    def extend(self, at, count, seed):
        ids, sequence = random_ids(count, seed), self.sequences[at]
        if len(sequence) + count > CONTEXT:
            with pytest.raises(kvpass.KVPassError, match="is full"):
                sequence.extend(ids)
        elif (logits := self.attempt("extend", lambda: sequence.extend(ids, all_logits=True))) is not None:
            self.texts[at] += ids
            self.check(logits, self.texts[at])

    @rule(chosen=st.lists(places, min_size=1, unique=True), token=st.integers(0, VOCABULARY - SEQUENCES))
    def step(self, chosen, token):
        if chosen := [at for at in chosen if len(self.texts[at]) < CONTEXT]:
            sequences, tokens = [self.sequences[at] for at in chosen], [token + at for at in chosen]
            if (rows := self.attempt("step", lambda: self.model.step(sequences, tokens))) is not None:
                for at, row in zip(chosen, rows, strict=True):
                    self.texts[at].append(token + at)
                    self.check(row[None], self.texts[at])

    @rule(at=places, count=st.sampled_from([1, 17, 18, 30, 64, 100]))
    def drop(self, at, count):
        if count > len(self.texts[at]):
            with pytest.raises(kvpass.KVPassError, match="tokens to drop"):
                self.sequences[at].drop(count)
        else:
            self.sequences[at].drop(count)
            del self.texts[at][-count:]

    @rule(source=places, at=places)
    def fork(self, source, at):
        self.put(at, self.attempt("fork", self.sequences[source].fork), self.texts[source])

    @rule(source=places, at=places)
    def save_and_restore(self, source, at):
        def work():
            self.sequences[source].save(self.file)
            return self.model.restore(self.file)

        self.put(at, self.attempt("restore", work), self.texts[source])

    @rule(at=places)
    def close(self, at):
        self.put(at, self.model.new_sequence(), [])

    @rule(count=st.sampled_from([150, 70, 128, 129]), seed=seeds)
    def generate(self, count, seed):
        prompt = random_ids(150, seed)[:count]
        answer = self.model.generate(prompt, max_tokens=3)
        if ids := self.attempt("generate", lambda: [token.id for token in answer]):
            logits = reference_logits(self.reference, prompt + ids)[count - 1 : -1]
            assert (logits.max(-1) - logits[range(3), ids]).max() < TINY_BOUND
            self.seen.add("reuse" if answer.cached_tokens else "generate")

    @invariant()
    def lengths_agree(self):
        assert list(map(len, self.sequences)) == list(map(len, self.texts))

    def teardown(self):
        for sequence in self.sequences:
            sequence.close()
        assert not any(self.model.cache_bytes_used)


@pytest.mark.parametrize(
    ("fixture", "options"),
    [
        ("long_mixed", {}),
        ("long_mixed", {"devices": 3, "split": "tokens"}),
        ("hybrid", {}),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ("long_mixed", {"devices": 3}),
                ("long_mixed", {"no_kernels": True}),
                ("hybrid", {"devices": 4}),
                ("hybrid", {"no_kernels": True}),
                ("in_chunks", {}),
                ("sharing", {"devices": 2}),
            ]
        ),
    ],
    ids=str,
)
def test_any_mix_of_operations(request, compiled, tmp_path, fixture, options):
    checkpoint = request.getfixturevalue(fixture)
    settings = hypothesis.settings(
        max_examples=12, stateful_step_count=50, deadline=None, derandomize=True, database=None
    )
    artifact, reference, seen = compiled(checkpoint, **options), load_reference(checkpoint), set()
    with kvpass.load(artifact) as model:
        pages = PAGES * 64 // model.manifest.pools[0].page_tokens
        memory = max(bytes_per_device([pages] * 2, model.manifest.page_bytes))
    with kvpass.load(artifact, context=CONTEXT, max_sequences=SEQUENCES + 1, cache_memory=memory) as model:
        assert max(model.cache_bytes) <= memory
        run_state_machine_as_test(
            lambda: Sequences(model, reference, tmp_path / "saved", seen), settings=settings
        )
    assert seen == {"extend", "step", "fork", "restore", "generate", "reuse", "refusal"}
