"""A pass's options, which are its dataclass's fields, as flags spell them: `shard=devices=2 split=tokens`."""

import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from kvpass.errors import KVPassError

_TRUTHS = {"": True, "true": True, "1": True, "false": False, "0": False}
_NUMBERS: dict[str, tuple[Any, str, str]] = {
    "int": (int, r"-?\d{1,18}", "a whole number"),
    "float": (float, r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", "a number"),
}


def options_of(kind: type) -> dict[str, Field]:
    """A field that is left out of the `repr` is for Python callers alone."""
    listed = fields(kind) if is_dataclass(kind) else ()
    return {each.name.replace("_", "-"): each for each in listed if each.init and each.repr}


def _type_name(option: Field) -> str:
    """`int` for `int | None` too, whether or not the annotation is a string."""
    written = option.type.__name__ if isinstance(option.type, type) else str(option.type)
    return next(iter(re.findall(r"\b(?:bool|int|float)\b", written)), "str")


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def describe_options(kind: type) -> list[str]:
    """Each with its type and default."""
    return [
        f"{name}=<{_type_name(each)}>"
        + (f" (default: {_spelled(each.default)})" if each.default not in (MISSING, None, "") else "")
        for name, each in options_of(kind).items()
    ]


def summary_of(kind: type) -> str:
    """The first paragraph of its file's docstring; for a file of several passes, of its own."""
    module = sys.modules[kind.__module__]
    is_alone = sum(hasattr(each, "name") and hasattr(each, "run") for each in classes_in(module)) < 2
    own = (
        "" if (kind.__doc__ or "").startswith(f"{kind.__name__}(") else kind.__doc__
    )  # a dataclass makes one up
    text = (module.__doc__ or own if is_alone else own or module.__doc__) or ""
    return " ".join(text.split("\n\n")[0].split())


def classes_in(module: Any) -> list[Any]:
    """Those that it defines, and not those that it imports."""
    return [
        each for _, each in inspect.getmembers(module, inspect.isclass) if each.__module__ == module.__name__
    ]


def make_pass(text: str, known: Mapping[str, Any]) -> Any:
    """From `NAME` or `NAME=OPTIONS`."""
    name, _, settings = text.partition("=")
    options, values = options_of(known[name]), dict[str, Any]()
    for setting in filter(None, re.split(r" |,(?!\d)", settings)):  # shares=1,2,4 is one setting
        option, _, value = setting.partition("=")
        if option not in options:
            raise KVPassError(f"--{name} has no option {option!r}; it has {', '.join(options) or 'none'}")
        field, type_name = options[option].name, _type_name(options[option])
        convert, pattern, wanted = _NUMBERS.get(type_name, (str, "(?s).*", ""))
        if type_name == "bool":
            if value not in _TRUTHS:
                raise KVPassError(f"--{name}'s option {option} must be true or false, not {value!r}")
            values[field] = _TRUTHS[value]
        elif re.fullmatch(pattern, value):
            values[field] = convert(value)
        else:
            raise KVPassError(f"--{name}'s option {option} must be {wanted}, not {value!r}")
    for option, each in options.items():
        if each.name not in values and each.default is MISSING and each.default_factory is MISSING:
            raise KVPassError(f"--{name} needs its option {option}: --{name}={option}=VALUE")
    return known[name](**values)


def flag_of(made: Any) -> str:
    """What has `kvpass-opt` make the same pass."""
    settings = [
        f"{name}={_spelled(value)}"
        for name, each in options_of(type(made)).items()
        if (value := getattr(made, each.name)) != each.default
    ]
    return f"--{made.name}" + f"={' '.join(settings)}" * bool(settings)
