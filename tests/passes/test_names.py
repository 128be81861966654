from pathlib import Path

from kvpass.cli.opt import PASSES

LIT = Path(__file__).parents[1] / "lit"


def test_each_pass_names_its_file_and_its_lit_test():
    passes = [each for each in PASSES if hasattr(each, "run")]  # not the pipelines
    assert len(passes) > 30
    for each in passes:
        assert each.__module__.rpartition(".")[2] == each.name.replace("-", "_")
        assert f"--{each.name}" in (LIT / f"{each.name}.mlir").read_text()
