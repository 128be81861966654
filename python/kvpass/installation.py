"""Which of kvpass's tools this host has. One that only runs artifacts lacks most of them."""

import platform

from kvpass.errors import KVPassError

_FOR_EXPORTING = ("torch", "torch-mlir", "transformers", "iree-base-compiler")
_FOR_RUNNING = {
    "msgspec": ">=0.22",
    "tokenizers": "~=0.23.1",
    "jinja2": ">=3.1.6",
    "safetensors": ">=0.8",
    "llguidance": "~=1.9",
    "prompt_toolkit": "~=3.0",
}
_FOR_SERVING = ("starlette", "uvicorn", "pydantic", "prometheus-client", "llguidance")


def version_of(package: str) -> str | None:
    from importlib import metadata  # here, as it would add a twentieth to the start of `generate`

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_versions() -> str:
    packages = ("kvpass", "iree-base-runtime", *reversed(_FOR_EXPORTING))
    lines = [f"{package} {version_of(package) or '(not installed)'}" for package in packages]
    return "\n".join([*lines, f"Python {platform.python_version()} on {platform.machine()}"])


def lacking(package: str) -> str:
    way_out = (
        f'pip install "{package}{_FOR_RUNNING[package]}"'
        if package in _FOR_RUNNING
        else "install kvpass with its dependencies"
    )
    return f"this needs {package}, which is not installed; {way_out}"


def check_can_serve() -> None:
    if missing := [package for package in _FOR_SERVING if version_of(package) is None]:
        raise KVPassError(f"this needs {missing[0]}, which is not installed; pip install {' '.join(missing)}")


def check_can_export() -> None:
    if missing := [package for package in _FOR_EXPORTING if version_of(package) is None]:
        raise KVPassError(f"{lacking(missing[0])}, or export the model elsewhere and copy the artifact here")
