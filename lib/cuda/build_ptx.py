"""Compiles the CUDA kernels to PTX, with the NVRTC that PyPI has. Usage: build_ptx.py ABI.PY OUTPUT"""

import ctypes
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nvidia.cuda_nvrtc

HERE = Path(__file__).parent
_OPTIONS = [
    "--gpu-architecture=compute_80",
    "--std=c++17",
    "--device-as-default-execution-space",
    f"--include-path={HERE}",
]
_ENUMS = {"Element": "", "NormKind": "NORM_", "Activation": ""}  # with their members' prefix


def _abi_header(path: str) -> str:
    abi = runpy.run_path(path)
    numbers = {name: value for name, value in abi.items() if type(value) is int}
    numbers |= {prefix + each.name: each.value for name, prefix in _ENUMS.items() for each in abi[name]}
    return "".join(f"#define {name} {value}u\n" for name, value in numbers.items())


def _strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _load_nvrtc() -> ctypes.CDLL:
    libraries = Path(nvidia.cuda_nvrtc.__path__[0], "lib")
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))  # which NVRTC then finds by name
    return ctypes.CDLL(str(libraries / "libnvrtc.so.12"))


def _compile(nvrtc: ctypes.CDLL, abi_header: str, source: Path) -> bytes:
    program, text = ctypes.c_void_p(), (source.read_bytes(), source.name.encode())

    def output(kind: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.value

    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), *text, 1, _strings(abi_header), _strings("abi.h")
    )
    status = status or nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _strings(*_OPTIONS))
    sys.stderr.write(output("ProgramLog").decode())
    if status:
        sys.exit(f"NVRTC failed on {source.name} with status {status}")
    return output("PTX")


if __name__ == "__main__":
    with ThreadPoolExecutor() as threads:
        parts = threads.map(
            partial(_compile, _load_nvrtc(), _abi_header(sys.argv[1])), sorted(HERE.glob("*.cu"))
        )
        Path(sys.argv[2]).write_bytes(b"".join(parts))
