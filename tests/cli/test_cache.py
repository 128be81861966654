import pytest

import kvpass
from kvpass.artifact.folder import writing_artifact
from kvpass.artifact.user_cache import cache_folder, default_folder
from support.artifacts import copy_artifact, edit_manifest
from support.commands import run_kvpass


@pytest.fixture
def cached(talker):
    first, second = (
        copy_artifact(talker, default_folder("a", "0" * 64)),
        copy_artifact(talker, default_folder("b", "1" * 64)),
    )
    edit_manifest(second, lambda values: values["source"].update(model="someone/other"))
    return first, second


def test_an_empty_cache(capsys):
    for action in ("list", "clear"):
        status, out, err = run_kvpass(capsys, "cache", action)
        assert (status, out) == (0, "") and err.startswith("0 artifacts")


def test_listing_and_clearing_by_model_or_folder(talking, cached, capsys):
    rows = [line.split("\t") for line in run_kvpass(capsys, "cache", "list")[1].splitlines()]
    assert [(row[0], row[2]) for row in rows] == [
        (str(cached[0]), str(talking)),
        (str(cached[1]), "someone/other"),
    ]
    assert "max_sequences=3" in rows[0][3] and rows[0][1].endswith("KiB")
    assert run_kvpass(capsys, "cache", "clear", "someone/other", "unknown")[0] == 2 and cached[1].exists()
    assert run_kvpass(capsys, "cache", "clear", "someone/other")[0] == 0
    assert list(cache_folder().iterdir()) == [cached[0]]
    assert run_kvpass(capsys, "cache", "clear", cached[0])[0] == 0
    assert not list(cache_folder().iterdir())


def test_clearing_takes_damage_and_leftovers_but_nothing_of_the_users(talker, cached, capsys, tmp_path):
    (cached[1] / "manifest.json").write_text("{")
    (default_folder("killed", "2" * 64) / ".kvpass-partial-x").mkdir(parents=True)
    named_alike, link = default_folder("mine", "3" * 64), default_folder("link", "4" * 64)
    named_alike.mkdir()
    (named_alike / "notes").touch()
    link.symlink_to(copy_artifact(talker, tmp_path / "elsewhere"))
    kept = {named_alike, link, copy_artifact(talker, cache_folder() / "chosen-with-o")}
    assert run_kvpass(capsys, "cache", "clear")[0] == 0
    assert set(cache_folder().iterdir()) == kept and (link / "model.vmfb").exists()


def test_clearing_spares_an_export_at_work(talker, capsys):
    with writing_artifact(folder := default_folder("a", "0" * 64)) as new:
        copy_artifact(talker, new)
        assert "so it stays" in run_kvpass(capsys, "cache", "clear")[2]
    assert (folder / "model.vmfb").exists()


def test_an_export_clears_leftovers_and_a_damaged_manifest_of_its_own(talker, tiny, monkeypatch):
    def export(checkpoint, source, options, digest, folder, *others):
        with writing_artifact(folder) as new:
            copy_artifact(talker, new)

    monkeypatch.setattr("kvpass.exporter.pipeline.run_pipeline", export)
    ((folder := kvpass.export_model(tiny())) / "manifest.json").write_text("")
    (default_folder("killed", "2" * 64) / ".kvpass-partial-x").mkdir(parents=True)
    assert list(cache_folder().iterdir()) != [folder] == [kvpass.export_model(tiny())]
    assert list(cache_folder().iterdir()) == [folder] and (folder / "manifest.json").read_text()
