"""A user's own passes, under `kvpass-opt` and in an export."""

from pathlib import Path

import pytest

import kvpass
from kvpass.cli import opt
from kvpass.exporter import pipeline
from support.commands import run_kvpass
from support.families import FAMILIES

LAYER = Path(__file__).parents[1] / "lit" / "Inputs" / "layer.mlir"
PLUGIN = '''
from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import ClassVar

from kvpass.rewrite import Attention, attention_ops, functions, ops_in


@dataclass(frozen=True)
class Report:
    """Says what it is given."""

    name: ClassVar[str] = "report"
    label: str
    factor: float = 1.0
    loud: bool = False

    def run(self, module):
        cached = [bool(Attention.read(op).cache) for op in attention_ops(module)]
        print("report", self.label, self.factor, self.loud, cached, file=sys.stderr)


class Twice:
    name = "twice"

    def passes(self):
        return [Report("first"), Report("second")]


class Fail:
    name = "fail"

    def run(self, module):
        return 1 / 0


class Spoil:
    name = "spoil"

    def run(self, module):
        ops_in(functions(module)[0])[-1].erase()


class Widen:
    name = "widen"

    def run(self, module):
        for op in attention_ops(module):
            replace(Attention.read(op), cache_dtype="bf16").replace(op)
'''


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "my passes.py").write_text(PLUGIN)
    return path


def reports(log):
    return [line.removeprefix("report ") for line in log.splitlines() if line.startswith("report ")]


def test_options_pipelines_and_the_listing(plugin, capsys):
    loading = ["--load-pass-plugin", str(plugin)]
    assert opt.main([str(LAYER), "--report=label=7 factor=2e-1 loud", *loading, "--twice"]) == 0
    assert reports(capsys.readouterr().err) == [
        "7 0.2 True [False]",
        "first 1.0 False [False]",
        "second 1.0 False [False]",
    ]
    assert opt.main([*loading, "--list-passes"]) == 0
    assert (
        "--report\n      Says what it is given.\n        label=<str>\n        factor=<float> (default: 1.0)"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("source", "flag", "message"),
    [
        (PLUGIN, "--fail", "my passes.py:36: fail raised ZeroDivisionError"),
        (PLUGIN, "--spoil", "spoil left IR that is not valid"),
        (PLUGIN, "--report", "--report needs its option label"),
        (PLUGIN, "--report=label=a factor=much", "option factor must be a number, not 'much'"),
        (PLUGIN, "--add-pass=torch:twice", "--add-pass adds to --export-pipeline"),
        (PLUGIN.replace('"fail"', '"shard"'), "--twice", "a name of its own"),
        ("def (", "--twice", "loading it raised SyntaxError"),
        ("import sys\nsys.exit(0)", "--twice", "my passes.py:2: loading it raised SystemExit"),
        ("from kvpass.passes.shard import Shard", "--twice", "defines no pass"),
    ],
    ids=lambda each: each[-25:],
)
def test_a_faulty_plugin_is_named_and_nothing_is_written(plugin, tmp_path, capsys, source, flag, message):
    plugin.write_text(source)
    status = opt.main([str(LAYER), f"--load-pass-plugin={plugin}", flag, "-o", str(tmp_path / "out.mlir")])
    error = capsys.readouterr().err
    assert (status, error.count("\n")) == (2, 1) and message in error
    assert not (tmp_path / "out.mlir").exists()


def test_each_point_sees_the_same_in_an_export_and_in_kvpass_opt(tiny, plugin, tmp_path, capsys):
    flags = [f"--add-pass={point}:report=label={point}" for point in ("passes", "attention", "torch")]
    flags.append(f"--load-pass-plugin={plugin}")
    export = [
        "export",
        tiny(num_hidden_layers=1),
        "-o",
        tmp_path / "ir",
        "--kv-dtype=f32",
        *flags,
        "--compile-to",
    ]
    expected = ["torch 1.0 False []", "attention 1.0 False [False]", "passes 1.0 False [True]"]
    assert reports(run_kvpass(capsys, *export, "passes")[2]) == expected
    assert reports(run_kvpass(capsys, *export, "torch")[2]) == expected[:1]
    assert opt.main([str(tmp_path / "ir" / "model.torch.mlir"), "--export-pipeline=context=96", *flags]) == 0
    assert reports(capsys.readouterr().err) == expected


def test_the_hash_covers_the_plugins_content_and_not_its_place(tiny, plugin, tmp_path, monkeypatch):
    def folder_for(path, request="torch:twice"):
        return kvpass.export_model(tiny(), load_pass_plugin=path, add_pass=[request])

    monkeypatch.setattr(pipeline, "run_pipeline", lambda *_: None)
    first = folder_for(plugin)
    moved = plugin.rename(tmp_path / "moved.py")
    assert folder_for(moved) == first
    others = [kvpass.export_model(tiny()), folder_for(moved, "passes:twice")]
    moved.write_text(PLUGIN.replace("second", "other"))
    assert len({first, *others, folder_for(moved)}) == 4


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (None, "would run; give --add-pass"),
        ("late:twice", "where POINT is torch, attention, passes"),
        ("torch:thrice", "there is no pass 'thrice'; the plugins have fail, report"),
        (3, "--add-pass must be text"),
        ("attention:widen", "an added pass changed the type, heads or shape of layer 0's cache"),
    ],
)
def test_what_an_export_refuses(tiny, plugin, tmp_path, request_, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(
            tiny(num_hidden_layers=1),
            tmp_path / "out",
            load_pass_plugin=[plugin],
            add_pass=request_,
            kv_dtype="f32",
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {"devices": 2}),
        ("lfm2", {"devices": 2, "split": "layers"}),
        ("gemma3n", {"devices": 2, "kv_dtype": "int8"}),
        ("mistral", {"shares": "1,2,1", "split": "tokens"}),
    ],
    ids=str,
)
def test_a_pass_that_leaves_the_caches_alone_runs_with_any_placement(tiny, plugin, capsys, family, options):
    model = tiny(FAMILIES[family][0], **FAMILIES[family][1])
    kvpass.export_model(
        model, compile_to="passes", load_pass_plugin=plugin, add_pass="passes:twice", **options
    )
    assert len(reports(capsys.readouterr().err)) == 2
