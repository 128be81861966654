"""What IREE makes of a module, read from its IR: where data lives, what is copied, and what is replayed."""

import re
from collections import Counter

import pytest
from iree.compiler import ir
from iree.runtime import ParameterIndex

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.cache_spec import bytes_per_device
from kvpass.exporter import pipeline
from kvpass.ir.graph import block_of, nested_ops, ops_in, producer, users
from kvpass.ir.pass_manager import mlir_context
from kvpass.ir.symbols import find_function, symbol_name
from kvpass.runtime.device.sizes import choose_sizes
from kvpass.targets.compile import compile_flags
from kvpass.targets.iree_passes.replay_batches import ReplayBatches
from support.commands import run_tool

LAYERS = 2


@pytest.fixture
def stream_ir(tmp_path, monkeypatch):
    def export(model, **options):
        def stop_at_stream(module, architecture, output, meanwhile):
            meanwhile()
            flags = compile_flags(architecture, options.get("devices", 1))
            done = run_tool(
                "iree-compile", "-", *flags, "--compile-to=stream", "-o", output, input=module.get_asm()
            )
            assert done.returncode == 0, done.stderr

        monkeypatch.setattr(pipeline, "compile_module", stop_at_stream)
        return kvpass.export_model(model, tmp_path / "artifact", **options)

    return export


def uses_of_globals(function):
    """For each global that a submission binds: its name, the device, and the commands using it."""
    for submission in ops_in(function, "stream.cmd.execute"):
        device = int(re.search(r"@d(\d+)", str(submission.attributes["affinity"]))[1])
        bound, operands = list(block_of(submission).arguments), list(submission.operands)
        for position, inner in enumerate(bound):
            source = producer(operands[position])
            if source is not None and source.name == "util.global.load":
                yield source.attributes["global"].value, device, {user.name for user in users(inner)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"no_kernels": True},
        {"devices": 3},
        {"devices": 4, "split": "tokens"},
        pytest.param({"devices": 2, "no_kernels": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_caches_and_weights_stay_on_their_device_and_are_never_copied(tiny, stream_ir, options):
    manifest = read_manifest(folder := stream_ir(tiny(), **options))
    plan = kvpass.plan(tiny(), **{key: value for key, value in options.items() if key != "no_kernels"})
    with mlir_context():
        module = ir.Module.parse((folder / "model.vmfb").read_text())
        for name in ("forward_one", "forward_embeddings"):
            function = next(op for op in ops_in(module.operation) if symbol_name(op) == name)
            caches, weights = set(), set()
            for symbol, device, commands in uses_of_globals(function):
                assert "devices" not in options or symbol.endswith(f".d{device}")
                if symbol.startswith(("cache.", "pages.table")):  # IREE may put them in one buffer
                    assert commands == {"stream.cmd.dispatch"}
                    caches.add(device)
                elif "_proj" in symbol:
                    assert commands == {"stream.cmd.dispatch"}
                    weights.add(device)
            assert caches == weights == set(range(len(plan.cache_bytes)))
            # A cache that IREE had copied would be stored back; only the time of its last write is.
            stored = [op.attributes["global"].value for op in ops_in(function, "util.global.store")]
            assert all(symbol.endswith("__timepoint") for symbol in stored)
        # Only the pages asked for are copied. A whole pool's length would be one of its globals.
        count = len(manifest.caches)
        staged = len({(each.device, *each.widths.values()) for each in manifest.caches})
        for name, copies in [("stage_pages", count), ("read_pages", staged), ("write_pages", count)]:
            function = next(op for op in ops_in(module.operation) if symbol_name(op) == name)
            lengths = re.findall(r"stream\.cmd\.copy .*, %(\S+) :", str(function))
            assert len(lengths) == copies
            assert not any(each.startswith(("cache.", "pages.")) for each in lengths)
    pages = choose_sizes(manifest, None, None, None).pages
    assert bytes_per_device(pages, manifest.page_bytes) == plan.cache_bytes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mixtral", {"devices": 2}),
        pytest.param("llama", {"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_step_and_a_batch_replay_every_submission(tiny, tmp_path, monkeypatch, family, options):
    run, recorders = ReplayBatches.run, {}

    def observed(self, module):
        run(self, module)
        function = find_function(module, self.function)
        for each in (function, step := find_function(module, "forward_one")):
            assert not nested_ops(each, "hal.command_buffer.create")
        submissions = nested_ops(step, "hal.device.queue.execute.indirect")
        assert {producer(op.operands[4]).name for op in submissions} == {"util.global.load"}
        calls = [producer(op.operands[4]) for op in nested_ops(function, "hal.device.queue.execute.indirect")]
        recorders[self.function] = {op.attributes["callee"].value.rpartition(".")[0] for op in calls}

    monkeypatch.setattr(ReplayBatches, "run", observed)
    kvpass.export_model(tiny(family), tmp_path / "artifact", **options)
    assert recorders == {name: {f"{name}.replay"} for name in ("embed", "forward_embeddings")}


def test_a_layer_split_by_heads_has_two_reductions(tiny, tmp_path, stream_ir):
    text = (
        kvpass.export_model(tiny(), tmp_path / "ir", devices=2, compile_to="passes") / "model.passes.mlir"
    ).read_text()
    assert text[text.index("func.func @decoder") :].count('"kvpass.all_reduce"') == 2 * LAYERS
    with mlir_context():
        module = ir.Module.parse((stream_ir(tiny(), devices=2) / "model.vmfb").read_text())
        function = next(op for op in ops_in(module.operation) if symbol_name(op) == "forward_embeddings")
        sent = Counter(re.findall(r"stream\.cmd\.flush to\(#hal\.device\.affinity<@(d\d)>", str(function)))
    # One partial sum each way for each reduction, and then device 1's logits. The arguments need no copy.
    assert sent == {"d0": 2 * LAYERS + 1, "d1": 2 * LAYERS}


@pytest.mark.parametrize(
    "options",
    [{"devices": 2}, pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full)],
    ids=str,
)
def test_no_projection_is_stored_twice(tiny, compiled, options):
    folder = tiny(hidden_size=192, intermediate_size=192, vocab_size=192, head_dim=48)
    stored = ParameterIndex()
    stored.load(str(compiled(folder, **options) / "model.irpa"))
    planned = sum(device["weight_bytes"] for device in kvpass.plan(folder, **options).as_dict()["devices"])
    assert sum(entry.length for _, entry in stored.items()) == pytest.approx(planned, rel=0.02)
