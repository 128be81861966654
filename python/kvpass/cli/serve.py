"""Serve OpenAI's chat and completions API over HTTP."""

import argparse
import gc
import logging
import os
import re
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from kvpass.artifact.manifest import Manifest, read_manifest
from kvpass.cache_spec import bytes_per_device
from kvpass.cli.decoding_flags import add_generation_config_argument, add_template_keywords_argument
from kvpass.cli.export import add_export_options
from kvpass.cli.running import (
    add_drafting_arguments,
    add_hardware_arguments,
    add_model_argument,
    find_draft,
    find_model,
    load_model,
)
from kvpass.errors import KVPassError
from kvpass.installation import check_can_serve
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.device.launcher import follow_unless_first
from kvpass.runtime.device.sizes import choose_sizes
from kvpass.runtime.model import Model
from kvpass.runtime.text.conversation import template_keywords
from kvpass.runtime.text.options import Decoding

log = logging.getLogger(__name__)

_SEQUENCES, _CPU_CACHE_BYTES = 16, 2**31  # unless the export has more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="default: %(default)s")
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: %(default)s; 0 is any free one"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--api-key", metavar="KEY", help="that clients must give (default: $KVPASS_API_KEY)")
    add("--no-api-key", action="store_true", help="let anyone who can reach --host use the server")
    add = parser.add_argument
    add("--allow-origin", action="append", default=[], metavar="URL", help="of web pages that may use it")
    add("--served-model-name", metavar="NAME", help="that requests give as their model (default: MODEL|DIR)")
    add(
        "--max-queue", type=int, default=256, metavar="N", help="answers that may wait (default: %(default)s)"
    )
    add_template_keywords_argument(parser)
    add_generation_config_argument(parser)
    add_drafting_arguments(parser)
    add_hardware_arguments(parser)
    add_export_options(parser)
    parser.epilog = (
        f"{parser.epilog}Here --max-sequences defaults to {_SEQUENCES}, or the export's if that is more."
    )


def _api_key(arguments: argparse.Namespace) -> str | None:
    key: str | None = os.environ.get("KVPASS_API_KEY") if arguments.api_key is None else arguments.api_key
    if arguments.no_api_key:
        return None
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise KVPassError("the API key must be printable ASCII without spaces, and not empty")
    return key


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+/?", text):
        raise KVPassError(
            f"--allow-origin takes a scheme and a host, such as https://example.org, not {text!r:.80}"
        )
    return text.removesuffix("/").lower()


def _size_for_many(arguments: argparse.Namespace, manifest: Manifest) -> None:
    """Several slots, which share a cache of a modest size, as earlier prompts come to fill all of it."""
    if arguments.max_sequences is not None or not manifest.has_pages:
        return

    def cache_bytes(slots: int | None) -> int:
        return max(
            bytes_per_device(
                choose_sizes(manifest, arguments.context, slots, None).pages, manifest.page_bytes
            )
        )

    arguments.max_sequences = max(manifest.interface.max_sequences, _SEQUENCES)
    most = max(cache_bytes(None), _CPU_CACHE_BYTES if manifest.target.is_host else 0)
    if arguments.cache_memory is None and cache_bytes(arguments.max_sequences) > most:
        arguments.cache_memory = most


def _names(arguments: argparse.Namespace, model: Model) -> list[str]:
    if arguments.served_model_name:
        return [arguments.served_model_name]
    return [arguments.model, Path(arguments.model).resolve().name, model.manifest.source.model]


def _warm_up(model: Model, keywords: dict[str, Any]) -> None:
    """Refuses now what every request would meet, and imports what the first one would wait for."""
    if not model.tokenizer.exists:
        raise KVPassError(
            f"{model.tokenizer.settings.refusal or 'the artifact has no tokenizer'}, so it cannot serve"
        )
    list(model.generate([0], max_tokens=0, **keywords))
    with suppress(KVPassError):  # completions need no template
        model.generate("a")
    with suppress(KVPassError, ModuleNotFoundError):  # nor does text need a processor
        model.images.load_processor()


def run(arguments: argparse.Namespace) -> int:
    follow_unless_first(Path(arguments.model))
    check_can_serve()
    from kvpass.server.access import Access  # here, so that --help needs none of the server's packages
    from kvpass.server.listening import Server, bind, url_of
    from kvpass.server.served import Served

    key, port = _api_key(arguments), whole_number(arguments.port, "--port", 0, 65535)
    is_guarded = key is not None or arguments.no_api_key
    host_names = None if is_guarded else ["localhost", arguments.host.lower()]
    access = Access(key, list(map(_origin, arguments.allow_origin)), host_names)
    max_queue = whole_number(arguments.max_queue, "--max-queue", 0)
    Decoding(generation_config=arguments.generation_config)  # refuses a bad one before any export
    with ExitStack() as stack:
        listener = stack.enter_context(bind(arguments.host, port, may_be_public=is_guarded))
        _size_for_many(arguments, read_manifest(folder := find_model(arguments)))
        model = stack.enter_context(load_model(arguments, folder=folder))
        keywords = {name: getattr(arguments, name) for name in ("generation_config", "prompt_lookup")}
        if arguments.draft is not None:
            keywords["draft"] = stack.enter_context(
                model.load_draft(find_draft(arguments), model.cache.slots)
            )
        _warm_up(model, keywords)
        template_keywords(model.tokenizer, arguments.chat_template_kwargs)
        served = Served(model, _names(arguments, model), arguments.chat_template_kwargs or {}, keywords)
        server = Server(served, access, max_queue)
        gc.freeze()  # what is loaded stays; the cycles that requests leave are collected as usual
        gc.set_threshold(2000)
        # uvicorn raises the signal again when it has finished.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: server.stop()))
        listener.listen()
        slots, context = model.cache.slots, model.cache.capacity
        log.info(
            "serving %s at %s/v1, %d answers at a time, of up to %d tokens",
            served.names[0],
            url_of(listener),
            slots,
            context,
        )
        server.run(listener)
    return 0
