"""Damage of any kind is refused, or changes no logit."""

import json
import os
import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.artifact.checksum import file_checksum
from kvpass.artifact.manifest import read_manifest
from kvpass.cli.main import make_parser
from support.artifacts import assert_gives, copy_artifact, edit_manifest
from support.json_values import JSON_VALUES, places_in, with_value
from support.stored import FORMATS, needs_x86, stored_logits

fuzzing = settings(
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def artifact(talker, tmp_path):
    return copy_artifact(talker, tmp_path / "an 'artifact' 日本")


@pytest.mark.parametrize("name", ["model.irpa", "model.vmfb"])
def test_one_changed_bit_anywhere_is_refused(artifact, name):
    data = (artifact / name).read_bytes()
    for at in [0, len(data) - 1, *np.random.default_rng(0).integers(len(data), size=20)]:
        (artifact / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(kvpass.KVPassError, match=f"{name} is damaged: its checksum is wrong"):
            kvpass.load(artifact)


def test_a_file_that_was_found_whole_is_checked_again_once_it_changes(talker_logits, artifact, monkeypatch):
    monkeypatch.setattr("kvpass.artifact.checksum._CLOCK_STEP_NS", 0)
    assert_gives(artifact, talker_logits)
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
    assert (given.max_sequences, given.kv_dtype, given.trust_remote_code) == (3, "f32", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values["interface"].update(logit_count=100), "not as they were exported"),
        (lambda values: values["caches"][0].update(kv_heads=[1, 0]), "not as they were exported"),
        (lambda values: values["pools"][0].update(page_tokens=32), "not as they were exported"),
        (lambda values: values.update(format_version=1), "not as they were exported"),
        (lambda values: values["caches"][0].update(pool=1), "its pools are impossible"),
        (lambda values: values["interface"].update(devices=10**9), r"<= 512 - at `\$.interface.devices`"),
        (lambda values: values["files"].update({"../other": 1}), "not a file beside it"),
        (lambda values: values["options"].clear(), "missing required field `weights`"),
    ],
)
def test_a_manifest_with_other_numbers(artifact, change, message):
    edit_manifest(artifact, change)
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.load(artifact)


def test_a_manifest_that_was_written_anew_cannot_have_logits_read_past_their_end(artifact):
    manifest = read_manifest(artifact)
    replace(manifest, interface=replace(manifest.interface, logit_count=10**8)).write(artifact)
    with kvpass.load(artifact) as model, pytest.raises(kvpass.KVPassError, match="does not fit its module"):
        model.new_sequence().extend([1])


@pytest.mark.parametrize("name", ["model.irpa", "model.vmfb"])
def test_iree_itself_refuses_zeros_whose_checksum_is_right(artifact, name):
    (artifact / name).write_bytes(bytes((artifact / name).stat().st_size))
    replace(read_manifest(artifact), checksums={}).write(artifact)
    with pytest.raises(kvpass.KVPassError, match=r"(?s)IREE cannot load.*kvpass (export|rebuild) "):
        kvpass.load(artifact)


@pytest.mark.parametrize("key", ["checksums", "layout_checksum", "caches", "pools", "work"])
def test_a_manifest_that_lacks_a_field(artifact, key):
    edit_manifest(artifact, lambda values: values.pop(key))
    with pytest.raises(kvpass.KVPassError, match=r"damaged .* export the model again"):
        kvpass.load(artifact)


def test_a_manifest_that_is_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "manifest.json")
    with pytest.raises(kvpass.KVPassError, match="not a file"):
        kvpass.load(tmp_path)


def test_a_template_that_was_cut_short_is_not_used_in_silence(artifact, caplog):
    (artifact / "chat_template.jinja").write_text("{{ bos_token }}")
    with kvpass.load(artifact) as model:
        model.generate("w1")
    assert "chat_template.jinja has changed since the export" in caplog.text


def assert_refused_or_right(artifact, expected):
    try:
        assert_gives(artifact, expected)
        with kvpass.load(artifact, threads=1) as model:
            list(model.generate("w1 w2", max_tokens=2))
            with model.new_sequence() as sequence:
                sequence.extend(range(41))
                sequence.save(artifact / "saved")
            logits = model.restore(artifact / "saved").extend([41])
    except kvpass.KVPassError:
        return
    np.testing.assert_allclose(logits, expected[41], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [pytest.param("1", marks=needs_x86), None], ids=["format 1", "current"])
@pytest.mark.parametrize("examples", [40, pytest.param(1500, marks=pytest.mark.full)])
def test_any_value_in_a_manifest(talker, talker_logits, tmp_path, name, examples):
    original, expected = (FORMATS / name, stored_logits(name)) if name else (talker, talker_logits)
    text = (copy_artifact(original, tmp_path) / "manifest.json").read_text()

    @settings(fuzzing, max_examples=examples)
    @given(st.sampled_from(places_in(json.loads(text))), JSON_VALUES)
    @example(("options", "weights"), "\ud800")
    @example(("source", "identity"), "\ud800")
    @example(("text", "response_template"), {"": ""})
    def check(place, value):
        (tmp_path / "manifest.json").write_text(json.dumps(with_value(json.loads(text), place, value)))
        assert_refused_or_right(tmp_path, expected)

    check()


@pytest.mark.parametrize("examples", [40, pytest.param(1500, marks=pytest.mark.full)])
def test_any_bytes_in_a_manifest(talker_logits, artifact, examples):
    data = (artifact / "manifest.json").read_bytes()

    @settings(fuzzing, max_examples=examples)
    @given(
        st.integers(0, len(data)),
        st.integers(0, 3),
        st.binary(max_size=3) | st.sampled_from([b"1", b"7"]),
    )
    def check(at, removed, added):
        (artifact / "manifest.json").write_bytes(data[:at] + added + data[at + removed :])
        assert_refused_or_right(artifact, talker_logits)

    check()


def test_an_export_lists_a_checksum_for_every_file(tiny, compiled):
    manifest = read_manifest(folder := compiled(tiny()))
    assert set(manifest.checksums) == {path.name for path in folder.iterdir()} - {"manifest.json"}


@pytest.mark.parametrize("at", [0, 4095, 4096, 5 * 4096 + 2])
def test_the_weights_checksum_sees_a_bit_and_the_order_of_pages(tmp_path, at):
    data, found = np.random.default_rng(0).bytes(5 * 4096 + 3), set()
    for each in (
        data,
        data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :],
        data[4096:8192] + data[:4096] + data[8192:],
    ):
        (tmp_path / "weights").write_bytes(each)
        found.add(file_checksum(tmp_path / "weights", by_pages=True))
    assert len(found) == 3
