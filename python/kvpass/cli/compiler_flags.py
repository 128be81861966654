"""The flags for a user's own passes and IREE flags, which several commands share."""

import argparse

from kvpass.exporter.added_passes import POINTS


def add_iree_flag_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--iree-flag", action="append", metavar="FLAG", help="for iree-compile, as --iree-flag=--NAME=VALUE"
    )


def add_plugin_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--load-pass-plugin", action="append", metavar="FILE", help="a Python file that defines passes"
    )
    parser.add_argument(
        "--add-pass",
        action="append",
        metavar="POINT:PASS[=OPTIONS]",
        help=f"run a further pass at a point of the export's pipeline: {', '.join(POINTS)}",
    )
