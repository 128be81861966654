"""Compiles a vision tower into a module of its own, which no pass for the decoder ever sees."""

import logging
from pathlib import Path
from typing import Any

from kvpass.artifact.vision import ENCODER, VISION_MODULE_FILE, VISION_WEIGHTS_FILE, VisionSettings
from kvpass.exporter.lowering import lower
from kvpass.exporter.options import ExportOptions
from kvpass.exporter.progress import progress
from kvpass.frontend.importer import import_function
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.frontend.vision import IMAGE_MODEL_TYPES, takes_images, tile_shape, trace_tower
from kvpass.ir.graph import functions, terminator
from kvpass.ir.pass_manager import run_passes
from kvpass.ir.tensors import shape_of
from kvpass.passes.simplify import Simplify
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.compile import compile_function

log = logging.getLogger(__name__)


def export_vision_tower(skeleton: Any, weights: StoredWeights, options: ExportOptions, folder: Path) -> None:
    config = skeleton.config
    if not takes_images(config):
        if getattr(config, "vision_config", None) is not None:
            log.warning(
                "only the text model is exported; images need one of %s", ", ".join(IMAGE_MODEL_TYPES)
            )
        return
    with progress("compiling the vision tower"):
        owner = import_function(trace_tower(skeleton), weights, ENCODER)
        module = owner.operation
        tokens, _ = shape_of(terminator(functions(module)[0]).operands[0])
        run_passes(module, [Simplify()])
        # In f32, as no probe measures the tower.
        lower(module, weights, options, Arithmetic()).write_archive(folder / VISION_WEIGHTS_FILE)
        compile_function(module, options.target, folder / VISION_MODULE_FILE)
    VisionSettings(config.image_token_id, list(tile_shape(config)), tokens).write(folder)
