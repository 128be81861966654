"""How large the cache is made at load."""

from dataclasses import dataclass

from kvpass.artifact.manifest import Manifest
from kvpass.cache_spec import bytes_per_device, pages_within, table_stride
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.sizes import parse_size

_MAX_ENTRIES = 2**28  # in the page table, or in a pool


@dataclass(frozen=True)
class Sizes:
    context: int
    slots: int
    pages: list[int]  # of each pool


def way_to_more_context(manifest: Manifest, context: int) -> str:
    interface = manifest.interface
    if interface.rope_switch == context:
        return "beyond that the model changes its RoPE table, which would spoil the cached keys"
    if context < interface.longest_context:
        return f"give a larger --context, up to {interface.longest_context}"
    if manifest.has_pages:
        return "that is the longest that this export allows"
    return "export with a larger --context"


def _fixed_sizes(manifest: Manifest, context: int, slots: int, memory: int | None) -> Sizes:
    """A format 1 module allocates what it was exported with."""
    pages = [manifest.interface.max_sequences]
    if slots > pages[0] or (memory and memory < max(bytes_per_device(pages, manifest.page_bytes))):
        raise KVPassError("an artifact of format 1 has a cache of one size; export the model again")
    return Sizes(context, slots, pages)


def choose_sizes(
    manifest: Manifest, context: int | None, slots: int | None, memory: int | str | None
) -> Sizes:
    """What is not given is the export's."""
    interface, pools, page_bytes = manifest.interface, manifest.pools, manifest.page_bytes
    context = interface.context if context is None else whole_number(context, "--context", 1)
    context = min(context, interface.rope_switch or context)  # as an export's stops there
    if context > interface.longest_context:
        raise KVPassError(
            f"--context is at most {interface.longest_context} here, not {context}; "
            + way_to_more_context(manifest, interface.longest_context)
        )
    slots = interface.max_sequences if slots is None else whole_number(slots, "--max-sequences", 1)
    limit = None if memory is None else parse_size(memory, "--cache-memory")
    if not manifest.has_pages:
        return _fixed_sizes(manifest, context, slots, limit)
    if limit is None:
        pages = [pool.default_pages(context, slots) for pool in pools]
    else:
        _, pages = pages_within(
            pools, context, slots, lambda each: max(bytes_per_device(each, page_bytes)) <= limit
        )
    if not all(pages):
        least = max(bytes_per_device([1] * len(pools), page_bytes))
        raise KVPassError(f"--cache-memory must hold a page of each layer, which takes {least:,} bytes")
    if max(*pages, slots * len(pools) * table_stride(pools, context)) > _MAX_ENTRIES:
        raise KVPassError(
            "the cache is too large; give a smaller --context, --max-sequences or --cache-memory"
        )
    return Sizes(context, slots, pages)
