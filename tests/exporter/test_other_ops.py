"""Ops that no tested family has, put into a Llama's MLP."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP

import kvpass
from support.matching import TINY_BOUND, assert_matches
from support.tiny_models import load_reference, logits_in_phases, random_ids, reference_logits


def routing(rows):
    scores = rows[..., :7]
    (lowest, last), best = scores.min(-1, keepdim=True), scores.argmax(-1)
    chosen = torch.cat([last, best[..., None]], -1)
    gates = torch.zeros_like(scores).scatter_add(-1, chosen, rows[..., 7:9]) + functional.one_hot(best, 7)
    return rows * lowest + gates.repeat(1, 1, 7)[..., :48]


def written_in_place(rows):
    pairs = torch.stack([rows, rows.tanh()])
    pairs[1, ..., 1::3] = rows[..., :16]
    return pairs[0] * pairs[1]


def known_only_to_torch(rows):
    halves = functional.glu(rows), functional.hardswish(rows[..., :24])
    return functional.normalize(torch.concat(halves, -1), dim=-1) + torch.logsumexp(rows, -1, keepdim=True)


def reaching_back(rows):
    """A shift by one token, then a dilated convolution of all channels."""
    shifted = torch.cat([torch.full((1, 1, 48), 0.5), rows[:, :-1]], 1)
    weight = torch.arange(48 * 48 * 3.0).sin().view(48, 48, 3) / 10
    return functional.conv1d(functional.pad(shifted.mT, (4, 0)), weight, dilation=2).mT


@pytest.fixture
def with_op(tiny, tmp_path, monkeypatch):
    def export(function):
        forward = LlamaMLP.forward
        monkeypatch.setattr(LlamaMLP, "forward", lambda self, rows: function(forward(self, rows)))
        return lambda folder: kvpass.export_model(folder, tmp_path / "out", kv_dtype="f32")

    return export


@pytest.mark.full
@pytest.mark.parametrize("function", [routing, written_in_place, known_only_to_torch])
def test_matches(tiny, with_op, function):
    assert_matches(with_op(function), tiny(num_hidden_layers=1))


@pytest.mark.full
def test_what_reaches_back_keeps_a_state(tiny, with_op):
    folder, ids = tiny(num_hidden_layers=1), random_ids(42)
    with kvpass.load(with_op(reaching_back)(folder)) as model:
        logits = logits_in_phases(model, ids)
    np.testing.assert_allclose(logits, reference_logits(load_reference(folder), ids), rtol=0, atol=TINY_BOUND)


def test_a_refusal_says_what_kvpass_lacks_and_what_to_do(tiny, with_op):
    export = with_op(lambda rows: rows.kthvalue(3, -1, keepdim=True).values * rows)
    with pytest.raises(
        kvpass.KVPassError, match=r"kvpass has no support for aten\.kthvalue; run this model in"
    ):
        export(tiny(num_hidden_layers=1))
