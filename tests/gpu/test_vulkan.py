"""Modules that really run on Vulkan, against transformers."""

import functools
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import kvpass
from kvpass.runtime.device.batch import Inputs
from kvpass.runtime.device.transfers import Transfers
from kvpass.runtime.device.vulkan import LOADER
from support.commands import run_kvpass, run_tool
from support.families import FAMILIES
from support.matching import TINY_BOUND, assert_matches
from support.not_finite import assert_refused_without_a_trace, refused
from support.overflows import offset_values, one_logit_is_nan, overflowing_key
from support.texts import greedy
from support.tiny_models import load_reference, random_ids, reference_logits

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def family(tiny, name, **changes):
    return tiny(FAMILIES[name][0], **FAMILIES[name][1] | changes)


@pytest.fixture
def artifact(tiny, on_vulkan):
    return on_vulkan(tiny(), max_sequences=3)


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("llama", {}, {"max_sequences": 3}),
        ("qwen3", {"dtype": torch.float16}, {"kv_repeat": 3, "devices": 2}),
        ("mistral", {"dtype": torch.bfloat16}, {"devices": 2, "split": "tokens", "kv_repeat": 1}),
        ("gpt2", {"dtype": torch.float16}, {"kv_dtype": "f16"}),
        ("llama", {"head_dim": 150, "num_hidden_layers": 1}, {"kv_dtype": "f16"}),
        *(
            pytest.param(name, config, options, marks=pytest.mark.full)
            for name, config, options in [
                ("llama", {"head_dim": 150, "intermediate_size": 300}, {}),
                ("gemma2", {}, {}),
                (
                    "falcon, multi-query",
                    {"dtype": torch.bfloat16},
                    {"devices": 2, "split": "tokens", "kv_dtype": "bf16"},
                ),
                ("gpt_oss", {}, {}),
                ("codegen", {}, {}),
                ("gemma4", {}, {}),
                ("llama4", {}, {}),
                ("qwen3_5", {}, {"devices": 2}),
                ("nemotron_h", {}, {}),
                ("llama", {}, {"devices": 2, "split": "layers"}),
                ("llama", {}, {"shares": "1,2", "split": "tokens"}),
                ("bloom", {}, {"devices": 4, "split": "tokens"}),
                ("deepseek_v3", {}, {"devices": 2, "split": "tokens"}),
            ]
        ),
    ],
    ids=str,
)
def test_matches(tiny, on_vulkan, name, config, options):
    assert_matches(on_vulkan, family(tiny, name, **config), **options)


def test_more_keys_than_a_workgroup_has_threads(tiny, on_vulkan):
    folder, ids = tiny(num_hidden_layers=1, max_position_embeddings=300), random_ids(300)
    with kvpass.load(on_vulkan(folder)) as model, model.new_sequence() as sequence:
        logits = sequence.extend(ids, all_logits=True)
    np.testing.assert_allclose(logits, reference_logits(load_reference(folder), ids), rtol=0, atol=TINY_BOUND)


def test_a_crop_a_batch_and_a_saved_cache(tiny, compiled, artifact, tmp_path):
    texts = [random_ids(length, seed) for seed, length in enumerate((9, 20, 4))]
    expected = [reference_logits(load_reference(tiny()), ids)[-1] for ids in texts]
    with kvpass.load(artifact) as model:
        sequences = [model.new_sequence() for _ in texts]
        for sequence, ids in zip(sequences, texts, strict=True):
            sequence.extend(ids[:-1] + random_ids(5, 7))
            sequence.drop(5)
        sequences[1].save(tmp_path / "saved")
        np.testing.assert_allclose(
            model.step(sequences, [ids[-1] for ids in texts]), expected, rtol=0, atol=TINY_BOUND
        )
    for folder in (artifact, compiled(tiny())):
        with kvpass.load(folder) as model, model.restore(tmp_path / "saved") as sequence:
            np.testing.assert_allclose(sequence.extend(texts[1][-1:]), expected[1], rtol=0, atol=TINY_BOUND)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"devices": 2, "split": "tokens"}, marks=pytest.mark.full)], ids=str
)
class TestSharedPagesWithAWindow:
    """One layer slides and one does not. 150 tokens end inside a page, and the first has left the window."""

    @pytest.fixture
    def checkpoint(self, tiny):
        return family(tiny, "gemma2", max_position_embeddings=256)

    @pytest.fixture
    def model(self, checkpoint, on_vulkan, options):
        with kvpass.load(on_vulkan(checkpoint, **options), max_sequences=2) as model:
            yield model

    def test_a_fork_copies_on_write(self, checkpoint, model):
        reference, start = load_reference(checkpoint), random_ids(150)
        with model.new_sequence() as first:
            first.extend(start)
            alone = model.cache_bytes_used
            with first.fork() as second:
                assert model.cache_bytes_used == alone
                texts = {first: list(start), second: list(start)}
                for seed, (sequence, count) in enumerate([(first, 5), (second, 70), (first, 1), (second, 1)]):
                    texts[sequence] += (ids := random_ids(count, seed + 1))
                    expected = reference_logits(reference, texts[sequence])[-count:]
                    logits = sequence.extend(ids, all_logits=True)
                    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
        assert not any(model.cache_bytes_used)

    def test_a_prompt_reuses_an_earlier_ones_pages(self, checkpoint, model):
        start = random_ids(150)
        for tail, cached in [([1, 2, 3], 0), ([4, 5], 150), ([1, 2, 3, 6], 153)]:
            answer = model.generate(start + tail, max_tokens=6)
            assert [token.id for token in answer] == greedy(checkpoint, start + tail, 6)
            assert answer.cached_tokens == cached


def test_a_cache_beyond_the_kernels_reach_is_refused_at_load(artifact):
    with pytest.raises(kvpass.KVPassError, match="kernels cannot reach"):
        kvpass.load(artifact, cache_memory="4GiB")


def test_greedy_decoding_brings_back_only_tokens(tiny, artifact, monkeypatch):
    prompt, shapes, download = random_ids(6), [], Transfers.download
    monkeypatch.setattr(
        Transfers, "download", lambda *given, **more: shapes.append(given[2]) or download(*given, **more)
    )
    expected = load_reference(tiny()).generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)
    with kvpass.load(artifact) as model:
        assert prompt + [token.id for token in model.generate(prompt, max_tokens=9)] == expected[0].tolist()
        inputs = Inputs(prompt, [0] * 6, range(6), range(6), [5, 1, 3])
        best = reference_logits(load_reference(tiny()), prompt).argmax(-1)
        assert model._engine.greedy_tokens(inputs).tolist() == best[inputs.rows].tolist()
    assert shapes == [*[[1]] * 9, [3]]


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("number", [-1, 2**20, 2**32])
def test_a_number_out_of_range_gives_nan_and_writes_nothing(artifact, position, number):
    with kvpass.load(artifact) as model, model.new_sequence() as sequence:
        sequence.extend([5, 6, 7])
        expected, lists = sequence.extend([8]), [[1, 2], [0, 0], [0, 1], [0, 1], [0, 1]]
        lists[position][1] = number
        assert np.isnan(model._engine.forward(Inputs(*lists))).all()
        sequence.drop(1)
        np.testing.assert_array_equal(sequence.extend([8]), expected)


def test_stock_tools_and_turbines_entry_points(tiny, artifact):
    expected = reference_logits(load_reference(tiny()), range(64))
    run_module = functools.partial(
        run_tool, "iree-run-module", f"--vulkan_libvulkan_search_path={LOADER}", cwd=artifact
    )
    done = run_module("--flagfile=prefill.flags")
    logits = done.stdout.partition("xf32=")[2].strip("[]\n").split()
    np.testing.assert_allclose(
        np.array(logits, float), expected[-1], rtol=0, atol=TINY_BOUND, err_msg=done.stderr
    )
    loading = (artifact / "decode.flags").read_text().splitlines()[:3]
    done = run_module(*loading, "--function=run_initialize", "--input=1x4xi64=0,1,2,3")
    assert f"1x1xi64=[{expected[3].argmax()}]" in done.stdout, done.stderr


REPEATED_LOADS = """
import sys, kvpass
for _ in range(5):
    with kvpass.load(sys.argv[1]) as model:
        print([token.id for token in model.generate([1, 2, 3], max_tokens=2)])
"""


def test_signals_that_arrive_late_do_not_lose_the_device(tiny, artifact, tmp_path):
    """Without lib/vulkan_signals.c, about every other load fails here."""
    mapped = Path("/proc/self/maps").read_text().split()
    real = next(each for each in mapped if "/libvulkan.so" in each)
    source, late = Path(__file__).with_name("late_signals.c"), tmp_path / "libvulkan.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f'-DREAL_LOADER="{real}"']
    subprocess.run(["cc", *flags, source, "-o", late, "-ldl"], check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = run_tool(Path(sys.executable).name, "-c", REPEATED_LOADS, artifact, env=env)
    assert done.stdout.splitlines() == [str(greedy(tiny(), [1, 2, 3], 2))] * 5, done.stderr


BARE_HOST = """
import runpy, sys

class OnlyTheRuntime:
    def find_spec(self, name, *_):
        installed = ("numpy", "ml_dtypes", "msgspec", "kvpass", "iree")
        known = name.partition(".")[0] in {*sys.stdlib_module_names, *installed}
        if not known or name.startswith("iree.compiler"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, OnlyTheRuntime())
runpy.run_module("kvpass", run_name="__main__")
"""


def test_bench_checks_and_times_with_only_the_runtime(artifact, tmp_path, capsys):
    folder = shutil.copytree(artifact, tmp_path / "moved")
    assert run_kvpass(capsys, "verify", folder, "--tokens", 20, "--device", "vulkan://0")[0] == 0
    assert run_kvpass(capsys, "verify", folder, "--tokens", 20, "--save-reference")[0] == 0
    done = run_tool(Path(sys.executable).name, "-c", BARE_HOST, "bench", folder, "--rounds", 1)
    assert done.returncode == 0 and all(each in done.stdout for each in ("match (", "tokens/s", "GB/s")), (
        done.stderr
    )

    stored = dict(np.load(folder / "reference.npz"))
    np.savez(folder / "reference.npz", **stored | {"logits": stored["logits"] + 0.01})
    status, report, _ = run_kvpass(capsys, "bench", folder)
    assert status == 1 and "MISMATCH" in report and "tokens/s" not in report
    np.savez(folder / "reference.npz", **stored | {"export": "another"})
    assert "from another export" in run_kvpass(capsys, "bench", folder)[2]
    (folder / "reference.npz").write_text("cut short")
    assert "is damaged" in run_kvpass(capsys, "bench", folder)[2]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("vulkan://77", "cannot open vulkan://77; there is vulkan://0"),
        ("cuda://0", "must be like vulkan://0"),
        (["vulkan://0"] * 2, "give --device 1 times, not 2"),
    ],
)
def test_bad_devices(artifact, device, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.load(artifact, device=device)


def test_a_missing_driver(artifact, monkeypatch):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, "absent.json")
    done = run_tool("kvpass", "generate", artifact, "--prompt-ids", 1)
    assert done.returncode == 2 and "needs a Vulkan driver" in done.stderr


@pytest.mark.full
def test_too_little_memory(tiny, on_vulkan):
    """The software driver takes the process's own memory, which is what is limited here."""
    folder = on_vulkan(tiny(num_hidden_layers=8, head_dim=256), context=4096, max_sequences=64)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
    done = run_tool("kvpass", "generate", folder, "--prompt-ids", 1, preexec_fn=limit)
    assert (
        done.returncode == 2
        and "too little memory: the plan gives a device 8,192 MiB of cache" in done.stderr
    )


@pytest.mark.full
def test_smollm2_gives_transformers_greedy_tokens(on_vulkan):
    ids = transformers.AutoTokenizer.from_pretrained(SMALL)("The sky is blue because")["input_ids"]
    expected = load_reference(SMALL).generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    with kvpass.load(on_vulkan(SMALL, kv_dtype="f16", context=256)) as model:
        assert ids + [token.id for token in model.generate(ids, max_tokens=12)] == expected[0].tolist()


def test_an_overflow_is_refused_without_a_trace(tiny, changed, on_vulkan):
    checkpoint = changed(family(tiny, "gemma2"), overflowing_key)
    assert_refused_without_a_trace(on_vulkan(checkpoint, kv_dtype="f16"), [1, 24])


def test_no_greedy_token_comes_of_a_nan_in_any_logit(tiny, changed, on_vulkan):
    with kvpass.load(on_vulkan(changed(tiny(num_hidden_layers=1), one_logit_is_nan))) as model:
        for prompt in ([1], [1, 2]):
            with refused():
                next(model.generate(prompt))


@pytest.mark.full
def test_a_layer_that_f16_is_too_narrow_for_is_widened(tiny, changed, on_vulkan, capsys):
    artifact = on_vulkan(changed(tiny("qwen2"), offset_values), kv_dtype="auto")
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
