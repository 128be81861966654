"""The checkpoints that other libraries packed, and plain ones with the same weights."""

import functools
import hashlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from kvpass.quantisation.config import read_quantisation, without_quantisation
from kvpass.quantisation.reading import read_state
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.tensor import QuantisedTensor, plain
from support.tiny_models import ABSENT, edit_config

CHECKPOINTS = Path(__file__).parents[1] / "quantised" / "checkpoints"
PACKED = sorted(path.name for path in CHECKPOINTS.iterdir())


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@functools.cache
def names_in(folder):
    config = without_quantisation(config_of(folder))
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return SavedNames(skeleton)


def state_of(folder):
    return read_state([folder / "model.safetensors"], read_quantisation(config_of(folder)), names_in(folder))


def dequantised(name, folder):
    """A plain checkpoint, whose weights are shown to be just what the packer's library unpacks."""
    source = CHECKPOINTS / name
    state = state_of(source)
    weights = {key: plain(each).float().contiguous() + 0.0 for key, each in state.items()}
    digests = {
        key: hashlib.sha256(weights[key].numpy().tobytes()).hexdigest()[:16]
        for key, each in state.items()
        if isinstance(each, QuantisedTensor)
    }
    assert digests == json.loads((source / "dequantised.json").read_text())
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(Path(shutil.copy(source / "config.json", folder)).parent, quantization_config=ABSENT)
    return folder
