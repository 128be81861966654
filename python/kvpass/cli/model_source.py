"""`--revision` and `--adapter`, which with MODEL say which model is meant."""

import argparse


def add_revision_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="REV", help="a hub model's branch, tag or commit (default: main)"
    )


def add_adapter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--adapter",
        metavar="DIR|none",
        help="a LoRA adapter to merge; none leaves out one beside the weights",
    )
