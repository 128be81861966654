"""Damage of any kind is refused, or changes no logit."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.cli.main import make_parser
from support.json_values import JSON_VALUES, places_in, with_value
from support.stored import FORMATS, NEWEST, assert_runs_as, copy_stored, edit_manifest, needs_x86

pytestmark = needs_x86

MANIFEST = (FORMATS / NEWEST / "manifest.json").read_bytes()
fuzzing = settings(
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def artifact(tmp_path):
    return copy_stored(tmp_path / "an 'artifact' 日本")


@pytest.mark.parametrize("name", ["model.irpa", "model.vmfb"])
def test_one_changed_bit_anywhere_is_refused(artifact, name):
    data = (artifact / name).read_bytes()
    for at in [0, len(data) - 1, *np.random.default_rng(0).integers(len(data), size=20)]:
        (artifact / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(kvpass.KVPassError, match=f"{name} is damaged: its checksum is wrong"):
            kvpass.load(artifact)


def test_a_host_without_zlib_ng_finds_the_same_checksums(artifact):
    program = "import sys, kvpass; sys.modules['zlib_ng'] = None; kvpass.load(sys.argv[1]).close()"
    subprocess.run([sys.executable, "-c", program, artifact], check=True)
    (artifact / "model.irpa").write_bytes((artifact / "model.irpa").read_bytes()[:-1] + b"x")
    done = subprocess.run([sys.executable, "-c", program, artifact], capture_output=True, text=True)
    assert "its checksum is wrong" in done.stderr


def test_a_file_that_was_found_whole_is_checked_again_once_it_changes(artifact, monkeypatch):
    monkeypatch.setattr("kvpass.artifact.checksum._CLOCK_STEP_NS", 0)
    assert_runs_as(artifact)
    before = (path := artifact / "model.irpa").stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(kvpass.KVPassError, match="checksum is wrong"):
        kvpass.load(artifact)


def test_the_refusal_gives_the_export_as_a_command(artifact):
    model = "/models/it's a $(model) 模型"
    edit_manifest(artifact, lambda values: values["source"].update(model=model))
    edit_manifest(artifact, lambda values: values["options"].update(trust_remote_code=True, trust=True))
    (artifact / "model.irpa").unlink()
    with pytest.raises(kvpass.KVPassError) as refusal:
        kvpass.load(artifact)
    program, *words = shlex.split(str(refusal.value).partition("export the model again: ")[2])
    given = make_parser().parse_args(words)
    assert (program, given.model, given.output) == ("kvpass", model, str(artifact))
    assert (given.context, given.kv_dtype, given.trust_remote_code) == (48, "f32", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values["interface"].update(logit_count=100), "not as they were exported"),
        (lambda values: values["caches"][0].update(kv_heads=[1, 0]), "not as they were exported"),
        (lambda values: values["interface"].update(devices=10**9), "devices is out of range"),
        (lambda values: values["files"].update({"../other": 1}), "not a file beside it"),
        (lambda values: values["options"].clear(), "weights is missing"),
    ],
)
def test_a_manifest_with_other_numbers(artifact, change, message):
    edit_manifest(artifact, change)
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.load(artifact)


def test_a_manifest_without_checksums_cannot_have_logits_read_past_their_end(tmp_path):
    edit_manifest(copy_stored(tmp_path, "1"), lambda values: values["interface"].update(logit_count=10**8))
    with kvpass.load(tmp_path) as model, pytest.raises(kvpass.KVPassError, match="does not fit its module"):
        model.new_sequence().extend([1])


@pytest.mark.parametrize("name", ["model.irpa", "model.vmfb"])
def test_iree_itself_refuses_zeros_in_an_artifact_without_checksums(tmp_path, name):
    path = copy_stored(tmp_path, "1") / name
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(kvpass.KVPassError, match=r"(?s)IREE cannot load.*kvpass export tiny-random-llama"):
        kvpass.load(tmp_path)


def test_a_manifest_that_is_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "manifest.json")
    with pytest.raises(kvpass.KVPassError, match="not a file"):
        kvpass.load(tmp_path)


def test_a_template_that_was_cut_short_is_not_used_in_silence(artifact, caplog):
    (artifact / "chat_template.jinja").write_text("{{ bos_token }}")
    with kvpass.load(artifact) as model:
        model.generate("w1")
    assert "chat_template.jinja has changed since the export" in caplog.text


def assert_refused_or_right(artifact):
    try:
        assert_runs_as(artifact)
        with kvpass.load(artifact, threads=1) as model:
            list(model.generate("w1 w2", max_tokens=2))
            with model.new_sequence() as sequence:
                sequence.extend(range(41))
                sequence.save(artifact / "saved")
            logits = model.restore(artifact / "saved").extend([41])
    except kvpass.KVPassError:
        return
    np.testing.assert_allclose(logits, np.load(FORMATS / f"{NEWEST}.npy")[41], rtol=0, atol=1e-4)


@pytest.mark.parametrize("examples", [40, pytest.param(1500, marks=pytest.mark.full)])
def test_any_value_in_a_manifest(artifact, examples):
    @settings(fuzzing, max_examples=examples)
    @given(st.sampled_from(places_in(json.loads(MANIFEST))), JSON_VALUES)
    @example(("options", "weights"), "\ud800")
    @example(("source", "identity"), "\ud800")
    def check(place, value):
        (artifact / "manifest.json").write_text(json.dumps(with_value(json.loads(MANIFEST), place, value)))
        assert_refused_or_right(artifact)

    check()


@pytest.mark.parametrize("examples", [40, pytest.param(1500, marks=pytest.mark.full)])
def test_any_bytes_in_a_manifest(artifact, examples):
    @settings(fuzzing, max_examples=examples)
    @given(
        st.integers(0, len(MANIFEST)),
        st.integers(0, 3),
        st.binary(max_size=3) | st.sampled_from([b"1", b"7"]),
    )
    def check(at, removed, added):
        (artifact / "manifest.json").write_bytes(MANIFEST[:at] + added + MANIFEST[at + removed :])
        assert_refused_or_right(artifact)

    check()


def test_an_export_lists_a_checksum_for_every_file(tiny, compiled):
    manifest = read_manifest(folder := compiled(tiny()))
    assert set(manifest.checksums) == {path.name for path in folder.iterdir()} - {"manifest.json"}
