"""The PLACEMENT flags, which `plan`, `export` and `generate` share."""

import argparse
from dataclasses import fields
from typing import Any

from kvpass.planning.placement import KV_DTYPES, SPLITS, Placement
from kvpass.quantisation.config import WEIGHT_TYPES


def add_placement_arguments(parser: argparse.ArgumentParser) -> None:
    # Values are checked by Placement, so that the flags and the Python keywords are refused alike.
    group = parser.add_argument_group("placement")
    group.add_argument(
        "--devices", type=int, metavar="D", help="devices to spread the model over (default: 1)"
    )
    group.add_argument(
        "--shares", metavar="A,B,...", help="each device's part of the model, such as 1,2,4 (default: equal)"
    )
    group.add_argument(
        "--split", metavar="|".join(SPLITS), help="how devices share the model (default: heads)"
    )
    group.add_argument("--kv-repeat", type=int, metavar="R", help="store each KV head R times (default: 1)")
    group.add_argument(
        "--context", type=int, metavar="N", help="tokens per sequence (default: the model's, up to 4096)"
    )
    group.add_argument("--max-sequences", type=int, metavar="S", help="sequences held at once (default: 1)")
    group.add_argument(
        "--kv-dtype",
        metavar="|".join(KV_DTYPES),
        help="the cache's type (default: auto, which is f16 where that stays accurate)",
    )


def add_weights_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--weights", metavar="|".join(WEIGHT_TYPES), help="the weights' type (default: checkpoint)"
    )


def placement_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The placement flags that the user gave, as Python keywords."""
    given = {field.name: getattr(arguments, field.name) for field in fields(Placement)}
    return {name: value for name, value in given.items() if value is not None}
