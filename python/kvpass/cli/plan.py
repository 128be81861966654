"""Show the heads, cache and weights that each device would hold, from a model's config alone."""

import argparse
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from kvpass.cli.compiler_flags import add_iree_flag_argument
from kvpass.cli.model_source import add_adapter_argument, add_revision_argument
from kvpass.cli.placement import add_placement_arguments, add_weights_argument, placement_keywords

if TYPE_CHECKING:
    from kvpass.planning.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a model folder or a config file")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument(
        "--memory",
        metavar="SIZE[,...]",
        help="each device's memory, such as 24GiB; a list chooses --split and --shares; exit 1 if over",
    )
    add_revision_argument(parser)
    add_adapter_argument(parser)
    add_weights_argument(parser)
    add_placement_arguments(parser)
    group = parser.add_argument_group("for the export command that a list of sizes prints")
    group.add_argument("--distributed", action="store_true", help="a module for each device")
    add_iree_flag_argument(group)


def _export_command(result: "Plan", arguments: argparse.Namespace) -> str:
    model = "MODEL" if Path(arguments.model).is_file() else arguments.model  # a config alone has no weights
    others = {f"--{name}": getattr(arguments, name) for name in ("weights", "revision", "adapter")}
    given = [word for flag, value in others.items() if value for word in (flag, str(value))]
    given += ["--distributed"] * arguments.distributed
    given += [f"--iree-flag={flag}" for flag in arguments.iree_flag or ()]
    return shlex.join(["kvpass", "export", model, *result.placement.as_flags(), *given])


def run(arguments: argparse.Namespace) -> int:
    from kvpass.planning.plan_model import plan
    from kvpass.planning.report import format_report

    keywords = placement_keywords(arguments) | ({"weights": arguments.weights} if arguments.weights else {})
    result = plan(
        arguments.model,
        memory=arguments.memory,
        revision=arguments.revision,
        adapter=arguments.adapter,
        **keywords,
    )
    values, is_over = result.as_dict(), result.fit is not None and result.fit.fits is False
    was_searched = "," in (arguments.memory or "")
    if was_searched and not is_over and not values["export_refusal"]:
        values["export_command"] = _export_command(result, arguments)
    print(json.dumps(values, indent=2) if arguments.json else format_report(values))
    return int(is_over)
