import json

import pytest
from tokenizers import Tokenizer, models

from kvpass.frontend.text_files import quick_to_load


@pytest.mark.parametrize(
    ("left", "right", "is_joined"),
    [
        ("a", "b", True),
        ("Ġ日", '"\\\n', True),
        ("a ", "b", False),
        (" ", " ", False),
        ("#version", "s", False),
    ],
)
def test_a_saved_tokenizer_has_the_same_merges(left, right, is_joined):
    pieces = dict.fromkeys(["x", "y", "xy", left, right, left + right])
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("x", "y"), (left, right)]))
    saved = quick_to_load(backend)
    assert Tokenizer.from_str(saved).to_str() == backend.to_str()
    assert json.loads(saved)["model"]["merges"][0] == ("x y" if is_joined else ["x", "y"])


def test_a_tokenizer_without_merges_is_saved_as_it_is():
    backend = Tokenizer(models.Unigram([("a", -0.1), ("b", -1 / 3)], 0))
    assert quick_to_load(backend) == backend.to_str()
