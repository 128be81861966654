"""Quantises an OpenVINO model's weights as optimum-cli does: quantise_openvino.py INPUT MODE OUTPUT"""

import json
import math
import shutil
import sys
from pathlib import Path

import nncf
import openvino

MODEL = "openvino_model.xml"


def main(source: Path, mode: str, output: Path) -> None:
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("openvino_model.*"))
    model = openvino.Core().read_model(source / MODEL)
    hints = model.get_rt_info("runtime_options").value
    hints.pop("KV_CACHE_PRECISION", None)  # a quantised model gets the default, an 8-bit cache
    model.set_rt_info(hints, "runtime_options")
    width = json.loads((source / "config.json").read_text())["hidden_size"]
    options = {"ratio": 1.0, "group_size": math.gcd(128, width)} if mode.startswith("int4") else {}
    quantised = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)
    openvino.save_model(quantised, output / MODEL, compress_to_fp16=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
