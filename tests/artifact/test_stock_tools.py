"""An artifact under IREE's own tools and Python API, with nothing of ours."""

import shutil

import iree.runtime as rt
import numpy as np
import pytest
import torch

from support.commands import run_tool
from support.matching import TINY_BOUND
from support.tiny_models import VOCABULARY, load_reference, random_ids, reference_logits


def entry_points(folder):
    """A function that calls an entry point of a one-device module by name."""
    config, weights = rt.Config("local-sync"), rt.ParameterIndex()
    weights.load(str(folder / "model.irpa"))
    module = rt.load_vm_modules(
        rt.create_io_parameters_module(config.vm_instance, weights.create_provider("model")),
        rt.create_hal_module(config.vm_instance, config.device),
        rt.VmModule.copy_buffer(config.vm_instance, (folder / "model.vmfb").read_bytes()),
        config=config,
    )[-1]
    return lambda name, *arguments: np.asarray(module[name](*(np.array(each) for each in arguments)))


@pytest.fixture
def call(tiny, compiled):
    return entry_points(compiled(tiny()))


@pytest.mark.parametrize("options", [{}, {"devices": 2}], ids=str)
def test_the_flag_files_run_in_a_moved_artifact(tiny, compiled, tmp_path, options):
    folder = shutil.copytree(compiled(tiny(), **options), tmp_path / "a folder")
    done = run_tool("iree-run-module", "--flagfile=prefill.flags", "--output=@logits.npy", cwd=folder)
    assert done.returncode == 0, done.stderr
    expected = reference_logits(load_reference(tiny()), range(64))[-1:]
    np.testing.assert_allclose(np.load(folder / "logits.npy"), expected, rtol=0, atol=TINY_BOUND)
    assert f"1x{VOCABULARY}xf32=" in run_tool("iree-run-module", "--flagfile=decode.flags", cwd=folder).stdout
    for flags in ("prefill.flags", "decode.flags"):
        done = run_tool("iree-benchmark-module", f"--flagfile={flags}", "--benchmark_min_time=3x", cwd=folder)
        assert done.returncode == 0 and "BM_forward" in done.stdout, done.stderr


def test_too_few_devices_are_an_error(tiny, compiled, tmp_path):
    folder = compiled(tiny(), devices=2)
    (tmp_path / "one.flags").write_text(
        (folder / "decode.flags").read_text().replace("--device=local-task\n", "", 1)
    )
    done = run_tool("iree-run-module", f"--flagfile={tmp_path / 'one.flags'}", cwd=folder)
    assert done.returncode != 0 and "HAL device `d1` not found" in done.stderr


def test_turbines_entry_points_decode_greedily(tiny, call):
    for prompt in (random_ids(9), [4]):
        expected = (
            load_reference(tiny())
            .generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0]
            .tolist()
        )
        tokens = [call("run_initialize", [prompt])]
        assert call("get_seq_step") == len(prompt)
        for _ in range(7):
            tokens.append(call("run_forward", tokens[-1]))
        assert (tokens[0].shape, tokens[0].dtype) == ((1, 1), np.int64)
        assert [*prompt, *(token.item() for token in tokens)] == expected
        assert call("get_seq_step") == len(prompt) + 7


def test_a_module_with_rings_cuts_or_refuses_a_long_call(tiny, compiled):
    folder, prompt = tiny("mistral", sliding_window=7, max_position_embeddings=400), random_ids(400)
    call, expected = (
        entry_points(compiled(folder)),
        reference_logits(load_reference(folder), prompt).argmax(-1),
    )
    for length in (1, 17, 122, 123, 244, 399):
        assert call("run_initialize", [prompt[:length]]) == expected[length - 1]
        assert call("run_forward", [[prompt[length]]]) == expected[length]
    with pytest.raises(RuntimeError, match="at most 122 tokens in a call"):
        call("forward", prompt[:123], [0] * 123, range(123), range(123), [0])
    assert run_tool("iree-run-module", "--flagfile=prefill.flags", cwd=compiled(folder)).returncode == 0


def test_turbines_entry_points_stop_at_the_context(call):
    call("run_initialize", [[1] * 96])
    with pytest.raises(Exception, match="the context is full"):
        call("run_forward", [[1]])
    assert call("get_seq_step") == 96


def test_embeddings_stand_in_for_tokens_and_rows_come_in_any_order(tiny, call):
    reference, indices = load_reference(tiny()), range(6)
    embeddings = call("embed", random_ids(6))
    np.testing.assert_array_equal(embeddings, reference.get_input_embeddings().weight.data[random_ids(6)])
    embeddings[2] = np.linspace(-1, 1, embeddings.shape[1])
    positions = torch.tensor([[0, 1, 5, 6, 20, 21]])
    expected = reference(
        inputs_embeds=torch.tensor(embeddings)[None], position_ids=positions, attention_mask=torch.ones(1, 6)
    )
    logits = call("forward_embeddings", embeddings, [0] * 6, indices, positions[0].numpy(), [5, 0, 3, 3])
    np.testing.assert_allclose(logits, expected.logits.data[0, [5, 0, 3, 3]], rtol=0, atol=TINY_BOUND)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("position", "what"), list(enumerate(["token id", "slot", "index", "position", "row"]))
)
def test_the_module_refuses_numbers_out_of_range(call, count, position, what):
    for wrong in (-1, [VOCABULARY, 1, 96, 96 + 2**17, count][position], 2**32):
        lists = [[0] * count for _ in range(5)]
        lists[position][-1] = wrong
        with pytest.raises(Exception, match=f"an? {what} is"):
            call("forward", *lists)


def test_the_module_refuses_lists_of_different_lengths(call):
    with pytest.raises(Exception, match="indices shape dimension 0 mismatch"):
        call("forward", [1, 2, 3], [0, 0, 0], [0, 1], [0, 1, 2], [0])


def test_rope_is_exact_at_large_positions(tiny, compiled):
    positions = np.array([0, 1, 50_000, 99_990, 99_999])
    logits = entry_points(compiled(tiny(), context=100_000))(
        "forward", random_ids(5), [0] * 5, range(5), positions, range(5)
    )
    inputs = {"position_ids": torch.tensor(positions)[None], "attention_mask": torch.ones(1, 5)}
    expected = load_reference(tiny())(torch.tensor([random_ids(5)]), **inputs).logits.data[0]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
