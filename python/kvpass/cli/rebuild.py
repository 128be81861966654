"""Compile an artifact's module again for the installed IREE. Needs no checkpoint."""

import argparse

from kvpass.paths import file_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR")


def run(arguments: argparse.Namespace) -> int:
    from kvpass.exporter.rebuild import rebuild

    rebuild(folder := file_path(arguments.artifact, "the artifact"))
    print(folder)
    return 0
