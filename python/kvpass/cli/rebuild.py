"""Compile an artifact's module again: for the installed IREE, from edited IR, or with other flags."""

import argparse

from kvpass.cli.compiler_flags import add_iree_flag_argument
from kvpass.paths import file_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR")
    parser.add_argument(
        "--ir", action="append", metavar="FILE", help="an edited copy of the artifact's model.mlir.gz"
    )
    add_iree_flag_argument(parser)
    parser.add_argument(
        "--reset-iree-flags", action="store_true", help="drop the flags that the artifact was compiled with"
    )


def run(arguments: argparse.Namespace) -> int:
    from kvpass.exporter.rebuild import rebuild

    folder = file_path(arguments.artifact, "the artifact")
    edited = [file_path(each, "--ir") for each in arguments.ir or ()]
    rebuild(folder, edited, arguments.iree_flag or (), arguments.reset_iree_flags)
    print(folder)
    return 0
