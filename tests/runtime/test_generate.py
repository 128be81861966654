import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.artifact.small_files import SmallFiles
from kvpass.runtime.decoding.sampling import Sampler
from kvpass.runtime.text.tokenizer import Tokenizer
from support.commands import run_kvpass
from support.texts import greedy
from support.tiny_models import VOCABULARY


@pytest.mark.parametrize(("flags", "ids"), [([], [100, 3, 4, 7]), (["--raw"], [3, 4])])
def test_text_goes_through_the_chat_template_unless_raw(talking, talker, capsys, flags, ids):
    status, out, err = run_kvpass(capsys, "generate", talker, "--prompt", "w3 w4", "--max-tokens", 9, *flags)
    assert status == 0
    assert out.split() == [f"w{token}" for token in greedy(talking, ids, 9) if token != 100]
    assert err.startswith("9 tokens")


def test_token_ids_need_no_tokenizer(tiny, compiled, capsys):
    status, out, _ = run_kvpass(capsys, "generate", compiled(tiny()), "--prompt-ids", 3, 4, "--max-tokens", 5)
    assert (status, list(map(int, out.split()))) == (0, greedy(tiny(), [3, 4], 5))
    status, _, err = run_kvpass(capsys, "generate", compiled(tiny()), "--prompt", "hello")
    assert status == 2 and "no tokenizer" in err


def test_any_end_token_of_the_generation_config_stops(tiny, tmp_path):
    expected = greedy(tiny(), [3, 4], 20)
    stop = next(at for at in range(3, 20) if expected[at] not in expected[:at])
    folder = shutil.copytree(tiny(), tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [VOCABULARY, expected[stop]]}))
    with kvpass.load(kvpass.export_model(folder, kv_dtype="f32")) as model:
        assert [token.id for token in model.generate([3, 4])] == expected[:stop]


def test_a_full_context_ends_generation_with_an_error_and_frees_the_slot(tiny, compiled):
    with kvpass.load(compiled(tiny())) as model:
        tokens = []
        with pytest.raises(kvpass.KVPassError, match="context of 96 tokens is full"):
            for token in model.generate([1] * 90):
                tokens.append(token)
        assert len(tokens) == 7
        assert len(list(model.generate([1], max_tokens=2))) == 2


def test_a_seed_repeats_a_sample(tiny, compiled):
    with kvpass.load(compiled(tiny())) as model:
        runs = [list(model.generate([1], max_tokens=20, temperature=1, seed=seed)) for seed in (5, 5, 6)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.6), (20, 0.5), (None, 0.999), (999, 1e-9)]
)
def test_samples_follow_transformers_distribution(top_k, top_p):
    logits, draws = np.random.default_rng(0).normal(size=400).astype(np.float32) * 1.5, 10_000
    scores = transformers.TemperatureLogitsWarper(0.8)(None, torch.from_numpy(logits)[None])
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1).numpy() * draws
    sampler = Sampler(0.8, top_k, top_p, seed=0)
    counts = np.bincount([sampler.choose(logits) for _ in range(draws)], minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temp", -1], "--temperature must be 0 or more"),
        (["--temp", "nan"], "--temperature must be 0 or more"),
        (["--top-p", 0], "--top-p must be above 0"),
        (["--top-k", -2], "--top-k must be a whole number"),
        (["--seed", -1], "--seed must be a whole number"),
        (["--max-tokens", -1], "--max-tokens must be a whole number"),
        (["--threads", 0], "--threads must be a whole number"),
        (["--kv-repeat", 3], "already compiled, so --kv-repeat cannot apply"),
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "caf\udce9"], "not UTF-8"),
        (["--prompt", "w1 " * 200], "context of 96 tokens is full"),
    ],
)
def test_bad_requests(talker, capsys, flags, message):
    status, out, err = run_kvpass(capsys, "generate", talker, "--prompt", "w1", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_chat_template_runs_in_a_sandbox(talker, tmp_path):
    folder = shutil.copytree(talker, tmp_path / "artifact")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with kvpass.load(folder) as model, pytest.raises(kvpass.KVPassError, match=r"unsafe.*--raw"):
        model.generate("w1")


def test_text_streams_whole_from_byte_tokens(talker, tmp_path):
    folder = shutil.copytree(talker, tmp_path / "artifact")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    backend.save(str(folder / "tokenizer.json"))
    decode = Tokenizer(SmallFiles(folder, manifest := read_manifest(folder)), manifest.text).stream(
        backend.encode("a日本語").ids
    )
    assert "".join(map(decode, [*"語".encode(), 256, *"日".encode(), 0xE6, 256])) == "語a日\ufffda"
