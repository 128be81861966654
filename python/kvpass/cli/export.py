"""Compile a model into an artifact, and print its folder."""

import argparse
from typing import Any

import kvpass
from kvpass.cli.compiler_flags import add_iree_flag_argument, add_plugin_arguments
from kvpass.cli.model_source import add_adapter_argument, add_revision_argument
from kvpass.cli.placement import add_placement_arguments, add_weights_argument, placement_keywords
from kvpass.exporter.options import ACTIVATION_TYPES, COMPILE_TO_CHOICES
from kvpass.targets.choice import TARGETS


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        default=None,
        help="run the Python code that a model comes with",
    )


def add_export_options(parser: argparse.ArgumentParser) -> None:
    add_placement_arguments(parser)
    add_adapter_argument(parser)
    add_trust_argument(parser)
    group = parser.add_argument_group("compilation")
    group.add_argument("--target", metavar="|".join(TARGETS), help="the kind of device (default: cpu)")
    group.add_argument(
        "--arch",
        metavar="NAME",
        help="avx512vnni, avx512, avx2, neoni8mm, neondot, neon or portable (default: this host's); "
        "any CPU that IREE knows, such as znver4 or riscv64; or a GPU's, such as sm_80",
    )
    add_weights_argument(group)
    group.add_argument(
        "--activations",
        metavar="|".join(ACTIVATION_TYPES),
        help="the narrowest type that a CPU's kernels round their inputs to; f32 is exact, and slower "
        "(default: auto, the fastest that stays accurate)",
    )
    group.add_argument(
        "--no-kernels", action="store_true", default=None, help="use IREE's generated code alone"
    )
    add_iree_flag_argument(group)
    add_plugin_arguments(group)
    group.add_argument("--verbose", action="store_true", help="log what each pass did")


def export_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The export options that the user gave."""
    names = ["target", "arch", "weights", "activations", "no_kernels", "trust_remote_code", "adapter"]
    given = {name: getattr(arguments, name) for name in (*names, "iree_flag", "load_pass_plugin", "add_pass")}
    return placement_keywords(arguments) | {name: value for name, value in given.items() if value is not None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    add_revision_argument(parser)
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="the artifact's folder (default: in the user's cache)"
    )
    parser.add_argument(
        "--compile-to",
        default="vmfb",
        metavar="|".join(COMPILE_TO_CHOICES),
        help="stop early, with IR and its weights",
    )
    parser.add_argument(
        "--distributed", action="store_true", help="a module for each device, to run under mpiexec"
    )
    add_export_options(parser)


def run(arguments: argparse.Namespace) -> int:
    keywords = export_keywords(arguments) | {
        "revision": arguments.revision,
        "distributed": arguments.distributed,
    }
    print(kvpass.export_model(arguments.model, arguments.output, compile_to=arguments.compile_to, **keywords))
    return 0
