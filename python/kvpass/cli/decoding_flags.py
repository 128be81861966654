"""The flags that say how an answer is made. Each is a keyword of `Model.generate`."""

import argparse
import json
from pathlib import Path
from typing import Any

from kvpass.runtime.text.options import OPTIONS


def _text_or_file(text: str) -> str:
    if not text.startswith("@"):
        return text
    try:
        return Path(text[1:]).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise argparse.ArgumentTypeError(f"cannot read {text[1:]}: {reason}") from error


def _json(text: str) -> Any:
    try:
        value = json.loads(_text_or_file(text))
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError("it must be JSON, or @FILE for a file that has JSON") from error
    if value is None:  # as jq gives for a key that is not there
        raise argparse.ArgumentTypeError("it is null; give a value, or leave the flag out")
    return value


def _json_or_none(text: str) -> Any:
    try:
        return text if text == "none" else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError("it must be a JSON object, or none") from error


def add_template_keywords_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template-kwargs", type=_json, metavar="JSON", help='such as {"enable_thinking": false}'
    )


def add_generation_config_argument(group: Any) -> None:
    group.add_argument(
        "--generation-config", type=_json_or_none, metavar="JSON|none", help="its settings, or none of them"
    )


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_template_keywords_argument(parser)

    add = parser.add_argument_group("where an answer ends").add_argument
    add("--max-tokens", type=int, metavar="N", help="default: as many as the context holds")
    add("--stop", action="append", metavar="TEXT", help="before this text; may be repeated")
    add("--stop-token-ids", type=int, nargs="+", metavar="ID", help="at one of these tokens too")
    add("--ignore-eos", action="store_true", help="not at the model's end tokens")

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", "--temp", type=float, metavar="T", help="default: 0, greedy; 1 with the next three")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among those that add up to P")
    add("--min-p", type=float, metavar="P", help="sample among those at least P times as likely as the first")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--presence-penalty", type=float, metavar="X", help="taken from the logit of a token that has come")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time that it has")
    add("--logit-bias", type=_json, metavar="JSON", help='added to logits, such as {"504": -100}')

    add = parser.add_argument_group("what the answer must be").add_mutually_exclusive_group().add_argument
    add("--json-schema", type=_json, metavar="JSON|@FILE")
    add("--regex", metavar="PATTERN")
    add("--grammar", type=_text_or_file, metavar="TEXT|@FILE", help="in Lark or GBNF")

    add = (group := parser.add_argument_group("in place of the checkpoint's generation config")).add_argument
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="0 allows any repetition")
    add("--min-new-tokens", type=int, metavar="N", help="no end token before that many")
    add_generation_config_argument(group)


def add_result_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "with any of these, the result is a line of JSON for each answer"
    ).add_argument
    add("-n", "--n", type=int, metavar="N", help="that many answers, from one prefill")
    add("--logprobs", type=int, metavar="K", help="each token's log-probability, and the K likeliest's")
    add("--prompt-logprobs", type=int, metavar="K", help="the same for the prompt's tokens")
    add(
        "--tools",
        type=_json,
        metavar="JSON|@FILE",
        help="functions that the model may call, in OpenAI's form",
    )
    add("--tool-choice", metavar="auto|none|required|NAME", help="default: auto")
    add(
        "--parallel-tool-calls",
        action=argparse.BooleanOptionalAction,
        help="default: an answer may make several",
    )


def add_messages_argument(group: Any) -> None:
    group.add_argument(
        "--messages", type=_json, metavar="JSON|@FILE", help="a list, each with a role and a content"
    )


def decoding_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of `Decoding`."""
    return {name: getattr(arguments, name, None) for name in OPTIONS}
