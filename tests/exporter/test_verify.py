import re
import shutil
from dataclasses import replace

import pytest
import torch

from kvpass.artifact.manifest import read_manifest
from kvpass.exporter import pipeline, verify
from kvpass.exporter.sample_texts import VERIFICATION, sample_ids
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.runtime.device.engine import Engine
from support.commands import run_kvpass
from support.overflows import offset_values, overflowing_value
from support.texts import with_text_of, with_words
from support.tiny_models import VOCABULARY


def largest_errors(report):
    return {
        phase: float(error) for phase, error in re.findall(r"(?m)^([a-z ]+?) +(\d\S+) +\S+ +\d+/\d+$", report)
    }


def test_a_right_artifact(tiny, compiled, capsys):
    status, out, _ = run_kvpass(capsys, "verify", compiled(tiny()))
    assert status == 0
    assert list(largest_errors(out)) == ["prefill", "chunked prefill", "decode"]
    assert max(largest_errors(out).values()) < 1e-4
    assert "96/96" in out and "48/48" in out
    assert "greedy tokens: 64/64" in out and "greedy answer: as transformers', for 16 tokens" in out


@pytest.mark.parametrize("kv_dtype", ["f32", "f16"])
def test_swapped_kv_heads_fail_on_the_logits(tiny, tmp_path, capsys, monkeypatch, kv_dtype):
    """The exporter itself swaps them, so every size, hash and file is as it should be."""

    class Swapping(StoredWeights):
        def read(self, key):
            is_swapped = re.fullmatch(r"model\.layers\.1\.self_attn\.[kv]_proj\.weight", key)
            return super().read(key).roll(8, 0) if is_swapped else super().read(key)

    monkeypatch.setattr(pipeline, "StoredWeights", Swapping)
    assert run_kvpass(capsys, "export", tiny(), "-o", tmp_path / "out", "--kv-dtype", kv_dtype)[0] == 0
    status, out, err = run_kvpass(capsys, "verify", tmp_path / "out")
    assert (status, err) == (1, "")
    assert min(largest_errors(out).values()) > 0.1
    assert "MISMATCH" in out
    assert ("does not explain the mismatch" in out) == (kv_dtype == "f16")


def test_a_model_that_does_not_tolerate_a_16_bit_cache(tiny, changed, compiled, capsys):
    checkpoint = changed(tiny("qwen2", num_hidden_layers=3), offset_values)
    status, out, _ = run_kvpass(capsys, "verify", compiled(checkpoint, kv_dtype="f16"))
    assert status == 1 and "export it with --kv-dtype f32" in out
    assert run_kvpass(capsys, "verify", compiled(checkpoint, kv_dtype="auto"))[0] == 0


def test_an_overflow_is_a_mismatch(tiny, changed, compiled, capsys):
    artifact = compiled(changed(tiny(), overflowing_value), kv_dtype="f16", max_sequences=2)
    status, out, _ = run_kvpass(capsys, "verify", artifact)
    assert status == 1 and "MISMATCH in the logits" in out and "--kv-dtype f32" in out


def test_a_wrong_greedy_token_fails(tiny, compiled, capsys, monkeypatch):
    greedy = Engine.greedy_tokens
    monkeypatch.setattr(Engine, "greedy_tokens", lambda *given: greedy(*given) // 2)
    status, out, _ = run_kvpass(capsys, "verify", compiled(tiny()))
    assert status == 1 and "MISMATCH in the greedy tokens and the greedy answer" in out


def test_a_template_that_gives_other_ids_fails(tiny, compiled, tmp_path, capsys):
    checkpoint = with_words(tiny(), tmp_path / "checkpoint", [f"w{n}" for n in range(VOCABULARY)])
    artifact = with_text_of(checkpoint, compiled(tiny()), tmp_path / "artifact")
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
    (artifact / "chat_template.jinja").write_text("{{ messages[0].content }}")
    status, out, _ = run_kvpass(capsys, "verify", artifact)
    assert status == 1 and "MISMATCH in the prompt ids" in out and "a chat of 1 message" in out


def test_other_end_tokens_fail(tiny, compiled, tmp_path, capsys):
    checkpoint = shutil.copytree(tiny(), tmp_path / "checkpoint")
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    status, out, _ = run_kvpass(capsys, "verify", compiled(tiny()), "--model", checkpoint)
    assert status == 1 and "MISMATCH in the end tokens" in out and "the checkpoint has [7, 8]" in out


@pytest.mark.parametrize(
    ("context", "window", "count"),
    [(96, 0, 96), (4096, 0, 577), (4096, 1024, 1185), (4096, 4096, 577), (2**15, 2**13, 577)],
)
def test_decoding_comes_after_a_chunk_and_a_window(tiny, compiled, context, window, count):
    manifest = read_manifest(compiled(tiny()))
    interface = replace(manifest.interface, context=context, longest_context=context)
    work = replace(manifest.work, windows=[window])
    assert verify._token_count(replace(manifest, interface=interface, work=work), None) == count


def test_the_text_does_not_repeat():
    numbers = {}
    ids = sample_ids(
        VERIFICATION,
        lambda text: [numbers.setdefault(each, len(numbers)) for each in text.split()],
        9999,
        4500,
    )
    runs = [tuple(ids[at : at + 5]) for at in range(len(ids) - 4)]
    assert len(ids) == 4500 and len(set(runs)) == len(runs)


def test_narrowed_weights_are_held_against_the_same_rounding(tiny, compiled, capsys):
    narrow = compiled(tiny(), weights="bf16")
    assert (narrow / "model.irpa").stat().st_size < 0.6 * (compiled(tiny()) / "model.irpa").stat().st_size
    status, out, _ = run_kvpass(capsys, "verify", narrow)
    assert status == 0 and max(largest_errors(out).values()) < 1e-4


def test_another_checkpoint_can_be_named(tiny, compiled, capsys):
    status, _, err = run_kvpass(capsys, "verify", compiled(tiny()), "--model", tiny(dtype=torch.bfloat16))
    assert status == 1
    assert "not those that were exported" in err


def test_a_folder_that_is_no_artifact(tiny, capsys):
    status, _, err = run_kvpass(capsys, "verify", tiny())
    assert status == 2 and "not a kvpass artifact" in err
