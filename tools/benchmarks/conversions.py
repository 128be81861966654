"""The peers' environment, and models in their own formats. Each is made once."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from systems import HERE, WORK, SystemFailedError, folder_of

PEERS = HERE.parents[1] / ".venv-peers"
_UNWANTED = [
    "torchvision",  # optimum-intel's is built for another torch, and transformers then fails to import
    "openvino-telemetry",  # or every import of OpenVINO is reported to its makers
]


def peers_python() -> Path:
    python, wanted, stamp = PEERS / "bin" / "python", HERE / "peers.txt", PEERS / "installed"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print("installing the peers, and building llama.cpp for this CPU", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", *_UNWANTED], check=True)
        stamp.write_text(wanted.read_text())
    return python


def _converted(model: str, suffix: str, command: list[Any], *after: str) -> str:
    """Runs the command once, with a place for its output and then `after` as the last arguments."""
    output = WORK / f"{Path(model).name}-{suffix}"
    if not output.exists():
        print(f"making {output.name}", file=sys.stderr)
        partial = output.with_name(f"partial-{output.name}")
        shutil.rmtree(partial, ignore_errors=True)
        done = subprocess.run([*command, partial, *after], capture_output=True, errors="replace", cwd=WORK)
        if done.returncode:
            raise SystemFailedError(f"cannot make {output.name}:\n{done.stderr[-2000:]}")
        partial.replace(output)
    return str(output)


def gguf(model: str, kind: str = "F16", quantiser: Path | None = None) -> str:
    """`quantiser` is a llama-quantize, for a format that is its own."""
    suffix = f"{kind.lower()}.gguf"
    if kind in ("F16", "BF16"):
        return _converted(model, suffix, [peers_python(), HERE / "to_gguf.py", folder_of(model), kind])
    if quantiser:
        return _converted(model, suffix, [quantiser, gguf(model)], kind)
    return _converted(model, suffix, [peers_python(), HERE / "quantise_gguf.py", gguf(model), kind])


def openvino_export(model: str, weights: str = "fp16") -> list[Any]:
    options = ["--task", "text-generation-with-past", "--weight-format", weights]
    return [peers_python().with_name("optimum-cli"), "export", "openvino", "-m", folder_of(model), *options]


def openvino_ir(model: str, kind: str = "fp16") -> str:
    """`kind` is fp16, or one of NNCF's modes."""
    if kind == "fp16":
        return _converted(model, "openvino", openvino_export(model))
    command = [peers_python(), HERE / "quantise_openvino.py", openvino_ir(model), kind]
    return _converted(model, f"openvino-{kind}", command)


def onnx(model: str, precision: str) -> str:
    builder = [peers_python(), "-m", "onnxruntime_genai.models.builder", "-i", folder_of(model)]
    return _converted(model, f"onnx-{precision}", [*builder, "-p", precision, "-e", "cpu", "-o"])
