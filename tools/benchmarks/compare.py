"""Times systems in alternating rounds of one run, and reports each as a ratio to a baseline."""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path

import processes
import throughput
from scale import at_scale
from scheduling import scheduling
from systems import HERE, PEER_SYSTEMS, WORK, peers_python

SUITES = {
    "peers": throughput.against_peers,
    "int8": partial(throughput.quantised, "int8", "Q8_0"),
    "int4": partial(throughput.quantised, "int4", "Q4_0"),
    "int8-cache": throughput.with_an_int8_cache,
    "context": throughput.against_context,
    "devices": throughput.against_one_device,
    "check": throughput.checking_drafts,
    "draft": throughput.with_a_draft,
    "useless-draft": throughput.with_a_useless_draft,
    "lookup": throughput.with_prompt_lookup,
    "sequences": throughput.several_sequences,
    "scheduler": scheduling,
    "release": throughput.against_a_release,
    "export": processes.exporting,
    "first-token": processes.first_token,
    "memory": processes.memory,
    "scale": at_scale,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: peers)")
    parser.add_argument("--model", help="default: the SmolLM2 that docs/performance.md names")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--peers", nargs="+", choices=PEER_SYSTEMS, default=list(PEER_SYSTEMS))
    parser.add_argument("--release", type=Path, metavar="VENV", help="another kvpass, for the release suite")
    parser.add_argument("--json", type=Path, metavar="FILE", help="adds every round's figures to this file")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draws the peers' figures of the JSON file")
    arguments = parser.parse_args()
    if not set(arguments.suites) <= set(SUITES) or arguments.rounds < 2:
        parser.error(f"choose suites among {', '.join(SUITES)}, and at least 2 rounds")
    if "release" in arguments.suites and not arguments.release:
        parser.error("the release suite needs --release")
    if arguments.chart and not arguments.json:
        parser.error("--chart needs --json")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    WORK.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites or ["peers"]:
        found = SUITES[suite](arguments)
        if path := arguments.json:
            results = json.loads(path.read_bytes()) if path.exists() else {}
            results.setdefault(suite, {})[Path(arguments.model or "default").name] = found
            rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
            path.write_text(json.dumps(rounded) + "\n")
    if arguments.chart:
        subprocess.run([peers_python(), HERE / "chart.py", arguments.json, arguments.chart], check=True)


if __name__ == "__main__":
    main()
