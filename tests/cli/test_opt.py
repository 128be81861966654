import gzip
import io
import re
from pathlib import Path

import pytest

import kvpass
from kvpass.cli.opt import PASSES, main
from support.commands import run_tool
from support.families import FAMILIES

LAYER = Path(__file__).parents[1] / "lit" / "Inputs" / "layer.mlir"
PIPELINE = ["--raise-attention", "--inject-causal-mask=context=96", "--inject-rows"]
PIPELINE += ["--replicate-kv-heads=repeat=3", "--inject-kv-cache=context=96"]


@pytest.fixture
def opt(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def test_the_ir_is_printed_after_each_pass():
    done = run_tool(
        "kvpass-opt",
        "--inject-rows",
        "--inject-kv-cache",
        "--mlir-print-ir-after-all",
        input=LAYER.read_text(),
    )
    assert done.returncode == 0
    first, second = done.stderr.split("IR Dump After ")[1:]
    assert "inject-rows" in first.splitlines()[0] and "cache = " not in first
    assert "inject-kv-cache" in second.splitlines()[0] and done.stdout.strip() in second


def test_the_pipeline_twice_changes_nothing_more(tiny, tmp_path, opt):
    folder = kvpass.export_model(tiny(), tmp_path / "ir", compile_to="torch")
    assert opt(folder / "model.torch.mlir", *PIPELINE, "-o", tmp_path / "once.mlir")[:2] == (0, "")
    once = (tmp_path / "once.mlir").read_text()
    assert once.count("head_map = [0, 1, 2, 3, 4, 5], kv_repeat = 3") == 2
    assert opt(*PIPELINE, tmp_path / "once.mlir")[:2] == (0, once)


def test_a_file_as_an_editor_saves_it(opt):
    text = f"{LAYER.read_text()}// -----\n{LAYER.read_text()}"
    clean = opt("--split-input-file", stdin=text.encode())
    assert clean[1].count("func.func") == 2
    assert opt("--split-input-file", stdin=text.replace("\n", "\r\n").encode("utf-8-sig")) == clean


def test_gzipped_ir_is_read_as_an_artifact_keeps_it(opt):
    assert opt(stdin=gzip.compress(LAYER.read_bytes())) == opt(LAYER)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--raise-atention"], "(did you mean --raise-attention?)"),
        (["-shard=devices=2"], "(did you mean --shard?)"),
        (["--shard", "devices=2"], "devices=2 stands alone"),
        (["--canonicalize"], "unrecognized argument --canonicalize; see"),
    ],
)
def test_a_mistyped_pass_gets_a_hint(opt, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        opt(LAYER, *words)
    assert message in capsys.readouterr().err


def test_a_plugin_cannot_erase_an_op_that_is_in_use(opt, tmp_path):
    (plugin := tmp_path / "erase.py").write_text(
        "from kvpass.rewrite import attention_ops\n"
        "class Erase:\n"
        "    name = 'erase'\n"
        "    def run(self, module): attention_ops(module)[0].erase()\n"
    )
    status, out, err = opt(LAYER, "--load-pass-plugin", plugin, "--erase")
    assert (status, out) == (2, "") and "erase.py:4: erase raised" in err and "while it has uses" in err


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        pytest.param([], gzip.compress(b"module {}")[:-9], "cannot read -: Compressed file", id="gzip"),
        ([], b"\nfunc.func @f(", "<stdin>:2: error: expected"),
        ([], b"\xff\x00\x80", "neither MLIR bytecode nor text"),
        ([], "module {}".encode("utf-16"), "save it as UTF-8"),
        (["missing.mlir"], b"", "cannot read missing.mlir"),
        (["--raise-attention"], b"", "found no attention"),
        (["--shard=pieces=2"], b"", "--shard has no option 'pieces'; it has devices, split"),
        (["--shard=devices=two"], b"", "--shard's option devices must be a whole number"),
        (["--inject-causal-mask=context=0"], b"", "--context must be a whole number"),
        (
            ["--inject-rows"],
            LAYER.read_bytes().replace(b"[0, 0, 1, 1]", b"[0, 0, 1, 7]"),
            "malformed kvpass.attention",
        ),
    ],
)
def test_bad_input_writes_nothing(opt, tmp_path, arguments, stdin, message):
    status, out, err = opt(*arguments, "-o", tmp_path / "out.mlir", stdin=stdin)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_diagnostics_that_differ_from_the_expected_fail(opt):
    text = b"// expected-error @+1 {{something else}}\nmodule {}\n"
    status, _, err = opt("--raise-attention", "--verify-diagnostics", stdin=text)
    assert status == 1
    assert "<stdin>:2: error: unexpected error: found no attention" in err
    assert 'expected error "something else" was not produced' in err


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"module attributes {a.b = " + b"[" * 200_000,
        pytest.param(lambda: b"module {" * 50_000, marks=pytest.mark.full),
        pytest.param(lambda: b"ML\xefR\x0d" + bytes(range(256)), marks=pytest.mark.full),
    ],
    ids=["attributes", "regions", "bytecode"],
)
def test_what_would_crash_mlir_is_refused_too(tmp_path, make):
    (tmp_path / "in.mlir").write_bytes(make())
    done = run_tool("kvpass-opt", tmp_path / "in.mlir")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_every_pass_is_listed_with_its_options(opt):
    status, out, _ = opt("--list-passes")
    assert status == 0 and all(f"  --{each.name}\n      " in out for each in PASSES)
    assert "--shard\n      Divides a module among devices.\n        devices=<int> (default: 1)\n" in out


def test_each_pass_is_timed(opt):
    status, _, log = opt(LAYER, "--inject-rows", "--inject-kv-cache", "--mlir-timing")
    rows = re.findall(r"(?m)^ +([\d.]+) s +[\d.]+%  (\S+)", log)
    assert status == 0 and [name for _, name in rows] == [
        "inject-rows",
        "inject-kv-cache",
        "(parsing,",
        "total",
    ]
    assert sum(float(seconds) for seconds, _ in rows[:-1]) == pytest.approx(float(rows[-1][0]), abs=1e-3)


def test_importing_torch_is_not_charged_to_a_pass():
    masked = (LAYER.parents[1] / "inject-causal-mask.mlir").read_text().split("// -----")[0]
    log = run_tool("kvpass-opt", "--inject-causal-mask=context=8", "--mlir-timing", input=masked).stderr
    rows = re.findall(r"(?m)^ +(-?[\d.]+) s +\S+%  (.+)", log)
    assert "(importing torch)" in [name for _, name in rows]
    assert all(float(seconds) >= 0 for seconds, _ in rows)


def test_torch_is_imported_only_if_a_pass_evaluates_something():
    program = "import sys; from kvpass.cli.opt import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    flags = [
        "--raise-attention",
        "--shard=devices=2",
        "--inject-kv-cache",
        "--offload-to-kernels",
        "--lower-attention",
    ]
    assert run_tool("python", "-c", program, LAYER, *flags, "-o", "/dev/null").stdout == "0 False\n"


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(each, marks=pytest.mark.full) for each in ("deepseek_v3", "lfm2"))]
)
def test_the_pipeline_is_what_an_export_runs(tiny, tmp_path, opt, family):
    model = tiny() if family == "llama" else tiny(FAMILIES[family][0], **FAMILIES[family][1])
    for compile_to in ("torch", "passes"):
        kvpass.export_model(
            model, tmp_path / "ir", compile_to=compile_to, shares="1,2", max_sequences=3, kv_dtype="f32"
        )
    flag = "--export-pipeline=shares=1,2 context=96 max-sequences=3 kv-dtype=f32"
    status, out, _ = opt(tmp_path / "ir" / "model.torch.mlir", flag)
    assert status == 0 and "kvpass.all_reduce" in out and out == opt(tmp_path / "ir" / "model.passes.mlir")[1]
