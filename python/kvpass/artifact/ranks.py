"""A distributed artifact, as one of its ranks sees it."""

from dataclasses import replace

from kvpass.artifact.manifest import Manifest

# Rank 0's entry point from the last stage's hidden states to logits, if the ranks are stages.
OUTPUT_HEAD = "output_head"


def rank_files(rank: int) -> tuple[str, str]:
    """Its module and its weights."""
    return f"rank{rank}.vmfb", f"rank{rank}.irpa"


def manifest_of_rank(manifest: Manifest, rank: int) -> Manifest:
    """Of its module, which is for one device and numbers only its own caches. Rank 0 has any vision tower."""
    others = {name for each in range(manifest.interface.devices) if each != rank for name in rank_files(each)}
    names = manifest.files.keys() - others if rank == 0 else manifest.files.keys() & rank_files(rank)
    return replace(
        manifest,
        interface=replace(manifest.interface, devices=1),
        caches=[replace(each, device=0) for each in manifest.caches if each.device == rank],
        states=[replace(each, device=0) for each in manifest.states if each.device == rank],
        files={name: manifest.files[name] for name in names},
    )
