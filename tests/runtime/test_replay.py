"""A call that replays an earlier one's commands has its own tokens, pages and sizes."""

from contextlib import ExitStack

import numpy as np
import pytest

import kvpass
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, random_ids, reference_logits

SEQUENCES = 32


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"devices": 2},
        {"no_kernels": True},  # its commands hold a number that it reads from the device
        pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_batches_of_sizes_that_repeat_and_collide(long_mixed, compiled, options):
    reference, artifact = load_reference(long_mixed), compiled(long_mixed, context=128, **options)

    def check(logits, ids):
        expected = reference_logits(reference, ids)[-len(logits) :]
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)

    with ExitStack() as stack:
        # Two loads of one module, whose pools differ in size.
        for slots, context in [(SEQUENCES, 128), (SEQUENCES + 5, 100)]:
            model = stack.enter_context(kvpass.load(artifact, max_sequences=slots, context=context))
            held = [(model.new_sequence(), []) for _ in range(SEQUENCES)]
            # Counts that differ by a multiple of 8 take each other's place.
            for turn, count in enumerate([2, 2, 10, 2, 3, 2, 32, 16, 16, 1, 32, 10]):
                chosen, tokens = (held[turn:] + held[:turn])[:count], random_ids(count, turn)
                rows = model.step([sequence for sequence, _ in chosen], tokens)
                for (_, ids), token, row in zip(chosen, tokens, rows, strict=True):
                    ids.append(token)
                    check(row[None], ids)
            # The same count of tokens, with other counts of rows.
            sequence, ids = held[0]
            for turn, all_logits in enumerate([True, False, False, True] * 2):
                ids += (tokens := random_ids(10, turn))
                check(np.atleast_2d(sequence.extend(tokens, all_logits=all_logits)), ids)
