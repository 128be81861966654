"""`kvpass COMMAND ...`: dispatches to the file of that name."""

import atexit
import gc
import logging
import sys
from collections.abc import Collection, Sequence
from importlib import import_module

from kvpass.cli.reporting import Parser, run_command

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each command, with its examples.
COMMANDS = {
    "plan": [
        f"{_MODEL} --devices 2",
        "config.json --devices 8 --split tokens --memory 24GiB --json",
        "./checkpoint --memory 24GiB,24GiB,48GiB",
    ],
    "export": [
        f"{_MODEL} -o smol",
        "./checkpoint --devices 2 --context 8192 --max-sequences 4",
        f"{_MODEL} -o ir --compile-to torch",
    ],
    "generate": [
        f'{_MODEL} --prompt "Why is the sky blue?"',
        "smol --prompt Hello --temperature 0.7 --seed 1",
    ],
    "chat": ["smol", f'{_MODEL} --system "Be brief." --sink-tokens 4'],
    "serve": [_MODEL, "smol --host 0.0.0.0 --api-key KEY --max-sequences 32 --cache-memory 4GiB"],
    "verify": ["smol", "smol --save-reference"],
    "bench": ["smol --threads 2"],
    "rebuild": ["smol", "smol --ir edited.mlir --iree-flag=--iree-llvmcpu-loop-unrolling"],
    "cache": ["list", f"clear {_MODEL}"],
}
_ENVIRONMENT = """environment:
  KVPASS_CACHE      where artifacts go without -o (default: ~/.cache/kvpass)
  KVPASS_API_KEY    for serve, in place of --api-key
  KVPASS_RANK_TIMEOUT  seconds after which a silent rank ends its job (default: 30)
  HF_TOKEN          for private and gated models; `hf auth login` works too
  HF_HUB_OFFLINE=1  use only models that have been downloaded"""


def make_parser(only: Collection[str] = COMMANDS) -> Parser:
    parser = Parser(
        prog="kvpass",
        description="Compile Hugging Face language models with IREE, and run them.",
        examples=[
            f"kvpass {name} {COMMANDS[name][0]}" for name in ("generate", "plan", "export", "chat", "serve")
        ],
        epilog=_ENVIRONMENT,
    )
    parser.add_version_argument()
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in only:
        command, examples = import_module(f"kvpass.cli.{name}"), COMMANDS[name]
        subparser = commands.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            examples=[f"kvpass {name} {example}" for example in examples],
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and the collector would walk torch's million objects in vain
        gc.set_threshold(3_000_000)
        atexit.register(gc.freeze)

    def run() -> int:
        words = list(sys.argv[1:] if argv is None else argv)
        only = COMMANDS.keys() & words[:1] or COMMANDS  # importing the others would delay the first token
        arguments = make_parser(only).parse_args(words)
        if getattr(arguments, "verbose", False):
            logging.getLogger("kvpass").setLevel(logging.DEBUG)
        status: int = arguments.run(arguments)
        return status

    return run_command("kvpass", run, argv)
