"""`--revision`, which every command that takes a hub id has."""

import argparse


def add_revision_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="REV", help="a hub model's branch, tag or commit (default: main)"
    )
