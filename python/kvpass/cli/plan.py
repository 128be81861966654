"""Show the heads, cache and weights that each device would hold, from a model's config alone."""

import argparse
import json

from kvpass.cli.model_source import add_adapter_argument, add_revision_argument
from kvpass.cli.placement import add_placement_arguments, add_weights_argument, placement_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a model folder or a config file")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument(
        "--memory", metavar="SIZE", help="check against each device's memory, such as 24GiB; exit 1 if over"
    )
    add_revision_argument(parser)
    add_adapter_argument(parser)
    add_weights_argument(parser)
    add_placement_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from kvpass.planning.plan import plan
    from kvpass.planning.report import format_report

    keywords = placement_keywords(arguments) | ({"weights": arguments.weights} if arguments.weights else {})
    result = plan(
        arguments.model,
        memory=arguments.memory,
        revision=arguments.revision,
        adapter=arguments.adapter,
        **keywords,
    )
    print(json.dumps(result.as_dict(), indent=2) if arguments.json else format_report(result.as_dict()))
    return 1 if result.fit is not None and result.fit.fits is False else 0
