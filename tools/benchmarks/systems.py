"""What is timed: a system's description, and kvpass's artifacts."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from results import RELEASE
from untrained import WIDE_MODELS, wide

import kvpass
from kvpass.frontend.find_checkpoint import find_checkpoint

HERE = Path(__file__).parent
WORK = HERE.parents[1] / "build" / "benchmark"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


class SystemFailedError(Exception):
    """It cannot convert the model, or run it, or gets it wrong."""


@dataclass(frozen=True)
class System:
    name: str
    kind: str
    settings: dict[str, Any]
    python: Path = Path(sys.executable)
    is_baseline: bool = False  # of several, the fastest counts
    launcher: tuple[str, ...] = ()  # the words before its command


def source_of(model: str) -> str:
    """A hub id or a folder."""
    return str(wide(model, WORK)) if model in WIDE_MODELS else model


@cache
def folder_of(model: str) -> Path:
    return find_checkpoint(source_of(model)).folder


def weight_options(weights: str) -> dict[str, Any]:
    """The models are in bf16 already, so that takes the export's defaults."""
    return {} if weights == "bf16" else {"weights": weights}


def export_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def _folder_name(model: str, options: dict[str, Any]) -> str:
    return "-".join([Path(model).name, *(f"{key}={value}" for key, value in options.items())])


def artifact(model: str, **options: Any) -> str:
    return str(kvpass.export_model(source_of(model), WORK / _folder_name(model, options), **options))


def exported(name: str, model: str, threads: int, *, is_baseline: bool = False, **options: Any) -> System:
    settings = {"path": artifact(model, **options), "threads": threads}
    return System(name, "kvpass", settings, is_baseline=is_baseline)


def released(venv: Path, model: str, threads: int, **options: Any) -> System:
    """Exported and run by the kvpass that is installed there."""
    folder = WORK / f"release-{_folder_name(model, options)}"
    command: list[Any] = [
        venv / "bin" / "kvpass",
        "export",
        source_of(model),
        *export_flags(options),
        "-o",
        folder,
    ]
    if (done := subprocess.run(command, capture_output=True, errors="replace")).returncode:
        raise SystemFailedError(f"the release cannot export {model}:\n{done.stderr[-2000:]}")
    settings = {"path": str(folder), "threads": threads}
    return System(RELEASE, "kvpass", settings, venv / "bin" / "python", is_baseline=True)


def variant(baseline: System, name: str, **settings: Any) -> System:
    return System(name, baseline.kind, baseline.settings | settings)
