"""What an export says when `iree-compile` fails, or gives IR that is not valid."""

import tempfile

import pytest

import kvpass
from kvpass.targets import compile as compiling


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_fault_is_traced_with_the_verifier_on(tiny, tmp_path, monkeypatch, is_silent):
    run = compiling._iree_compile

    def faulty(module, flags, output, *others):
        if is_silent and "--verify=false" in flags:
            output.write_text("util.return")
        else:
            run(module, [*flags, "--iree-hal-target-device=d1=absent"], output, *others)

    monkeypatch.setattr(compiling, "_iree_compile", faulty)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(kvpass.KVPassError, match=r"iree-compile failed: .*\nTo see it all") as caught:
        kvpass.export_model(tiny(), tmp_path / "artifact")
    assert "--compile-to=stream" in str(caught.value) and "--verify" not in str(caught.value)
    assert not (tmp_path / "artifact").exists()
