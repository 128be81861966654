"""`kvpass.export_model`: finds an earlier export by its hash, or has the pipeline make one."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvpass.artifact.folder import check_replaceable, intact_export, replace_manifest, writing_to
from kvpass.artifact.manifest import MANIFEST_FILE, is_artifact, read_manifest
from kvpass.artifact.manifest_parts import Source
from kvpass.artifact.user_cache import (
    cached_folders,
    default_folder,
    folders_of,
    remove_cached,
    remove_leftovers,
)
from kvpass.errors import KVPassError
from kvpass.exporter.added_passes import AddedPasses, as_list
from kvpass.exporter.options import COMPILE_TO_CHOICES, ExportOptions, check_choice, export_hash
from kvpass.exporter.progress import warn
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.digests import Digests
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.installation import check_can_export
from kvpass.paths import file_path
from kvpass.planning.adapter_config import NO_ADAPTER
from kvpass.planning.placement import Placement
from kvpass.targets.choice import find_target

log = logging.getLogger(__name__)


def _folder_in_cache(model_name: str, digest: str) -> Path:
    remove_leftovers()
    folder = default_folder(model_name, digest)
    if folder in cached_folders() and (folder / MANIFEST_FILE).exists() and not is_artifact(folder):
        with writing_to(folder):  # elsewhere, a damaged manifest leaves it to the user whose folder that is
            remove_cached(folder)
    return folder


def _known_digests(model_name: str, output: Path | None) -> dict[str, str]:
    """Of the weights of earlier exports, which need not be read again."""
    known: dict[str, str] = {}
    for folder in filter(None, [*folders_of(model_name), output]):
        with suppress(KVPassError):
            known |= read_manifest(folder).source.digests
    return known


def _rehearse(checkpoint: Checkpoint, options: ExportOptions) -> None:
    from kvpass.exporter.pipeline import rehearse

    rehearse(checkpoint, options)


def export_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    devices: int | None = None,
    shares: str | Sequence[int] | None = None,
    split: str = "heads",
    distributed: bool = False,
    kv_repeat: int = 1,
    context: int | None = None,
    max_sequences: int = 1,
    kv_dtype: str = "auto",
    target: str = "cpu",
    arch: str | None = None,
    weights: str = "checkpoint",
    activations: str = "auto",
    no_kernels: bool = False,
    iree_flag: str | Sequence[str] = (),
    load_pass_plugin: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    add_pass: str | Sequence[str] = (),
    compile_to: str = "vmfb",
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Path:
    """Compiles `model`, a hub id or a folder, and returns the artifact's folder.

    Without `output`, that is a folder in the user's cache. The keywords are `kvpass export`'s flags.
    """
    start = time.monotonic()
    check_can_export()
    chosen = None if output is None else file_path(output, "the output")
    check_choice("--compile-to", compile_to, COMPILE_TO_CHOICES)
    placement = Placement(1, split, kv_repeat, context, max_sequences, kv_dtype).on_devices(devices, shares)
    compiled_for = find_target(target, arch, list(map(str, as_list(iree_flag, "--iree-flag"))))
    options = ExportOptions(
        placement,
        compiled_for,
        weights,
        compiled_for.uses_kernels(no_kernels),
        activations=activations,
        distributed=bool(distributed),
        added_passes=AddedPasses.read(load_pass_plugin, add_pass),
    )

    checkpoint = find_checkpoint(
        model, revision, trust_remote_code, adapter, before_download=partial(_rehearse, options=options)
    )
    options = replace(
        options,
        trust_remote_code=checkpoint.runs_own_code or checkpoint.runs_tokenizer_code,
        adapter=None if adapter is None else checkpoint.adapter.name if checkpoint.adapter else NO_ADAPTER,
    )
    given = checkpoint.as_given
    digests = Digests(_known_digests(given.name, chosen))
    source = Source(given.name, given.revision or "", checkpoint.identity(digests), digests.of_weights)
    digest = export_hash(source.identity + checkpoint.other_code(digests), options, compile_to)
    folder = chosen or _folder_in_cache(given.name, digest)
    check_replaceable(folder)
    lacks_dumps = any(each.written and not each.written.exists() for each in compiled_for.user_flags)
    if compile_to == "vmfb" and not lacks_dumps and (manifest := intact_export(folder, digest)):
        log.info("reusing %s", folder)
        warn(manifest.warnings)
        if manifest.source != source:  # the same files, moved or touched
            with suppress(KVPassError):  # the folder may be read-only
                replace_manifest(
                    folder,
                    manifest,
                    replace(manifest, source=source, options=manifest.options | {"adapter": options.adapter}),
                )
        return folder

    # Importing torch and the compiler takes seconds, which a reused export does not pay.
    from kvpass.exporter.pipeline import run_pipeline

    run_pipeline(checkpoint, source, options, digest, folder, compile_to, digests.check_unchanged)
    log.info("exported in %.1f s", time.monotonic() - start)
    return folder
