"""Quantises a GGUF file as llama.cpp does by default: quantise_gguf.py INPUT Q4_0|Q8_0 OUTPUT"""

import ctypes
import sys
from pathlib import Path

import llama_cpp


def main(source: str, kind: str, output: Path) -> None:
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(output), ctypes.byref(settings)):
        sys.exit(f"llama.cpp cannot quantise {source}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
