"""What must hold on every target when a token overflows the cache."""

import numpy as np
import pytest

import kvpass
from support.overflows import BAD, without_bad
from support.tiny_models import random_ids

GOOD = without_bad(random_ids(90))


def refused():
    return pytest.raises(kvpass.KVPassError, match="logits are not numbers")


def assert_refused_without_a_trace(artifact, lengths):
    """At each length, a sequence goes on exactly as one does that was never given the token."""
    with kvpass.load(artifact) as model:
        for length in lengths:
            with model.new_sequence() as sequence:
                sequence.extend(GOOD[:length])
                expected = sequence.extend(GOOD[length : length + 3], all_logits=True)
            with model.new_sequence() as sequence:
                sequence.extend(GOOD[:length])
                for call in ([BAD], [*GOOD[:10], BAD], [BAD, *GOOD[:30]]):
                    with refused():
                        sequence.extend(call)
                    assert len(sequence) == length
                    logits = sequence.extend(GOOD[length : length + 3], all_logits=True)
                    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-2)  # f16's rounding
                    sequence.drop(3)
        for prompt in ([BAD], [*GOOD[:5], BAD]):
            with refused():
                next(model.generate(prompt))
