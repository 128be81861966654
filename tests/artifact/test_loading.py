import shutil

import pytest

import kvpass
from kvpass.artifact.manifest import FORMAT_VERSION
from support.artifacts import edit_manifest


@pytest.fixture
def artifact(tiny, compiled, tmp_path):
    return shutil.copytree(compiled(tiny()), tmp_path / "artifact")


def in_manifest(change):
    return lambda folder: edit_manifest(folder, change)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "not a kvpass artifact"),
        (rewrite("manifest.json", lambda data: data[:50]), "manifest.json is damaged"),
        (rewrite("manifest.json", lambda data: b"[]"), "not a kvpass artifact"),
        (
            in_manifest(lambda values: values.update(format_version=FORMAT_VERSION + 1)),
            "needs a newer kvpass",
        ),
        (
            in_manifest(lambda values: values["interface"].update(context="96")),
            r"Expected `int`, got `str` - at `\$.interface.context`",
        ),
        (
            in_manifest(lambda values: values["target"]["cpu_features"].append("warp")),
            "needs warp, which this CPU lacks",
        ),
        (in_manifest(lambda values: values["target"].update(machine="vax")), "is for vax"),
        (rewrite("model.irpa", lambda data: data[:-64]), "model.irpa is missing or has the wrong size"),
        (rewrite("model.irpa", lambda data: bytes(len(data))), "model.irpa is damaged"),
        (rewrite("model.vmfb", lambda data: bytes(len(data))), "model.vmfb is damaged"),
    ],
)
def test_damaged_artifacts_are_refused(artifact, damage, message):
    damage(artifact)
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.load(artifact)


def test_a_manifest_as_an_editor_saves_it(artifact):
    rewrite("manifest.json", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))(artifact)
    with kvpass.load(artifact) as model:
        assert model.context == 96
