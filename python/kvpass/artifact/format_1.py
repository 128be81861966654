"""Reads a format 1 manifest as one whose cache is a single pool, with a whole sequence in each page."""

from typing import Any


def upgraded(values: dict[str, Any]) -> dict[str, Any]:
    """A rebuild writes the result back, still as format 1: the module has no page tables."""
    try:
        if values["format_version"] != 1:
            raise ValueError("pools is missing")
        interface, text, dtype = values["interface"], values["text"], values["options"]["kv_dtype"]
        return values | {
            "interface": interface | {"longest_context": interface["context"]},
            "caches": [
                each | {"window": each["ring_window"], "dtype": dtype, "pool": 0} for each in values["caches"]
            ],
            "pools": [{"window": 0, "page_tokens": interface["context"]}],
            "target": values["target"] | {"device_uri": ""},
            "text": text | {"template_is_processors": text["content_in_parts"]},
        }
    except KeyError as error:
        raise ValueError(f"{error.args[0]} is missing") from error
    except TypeError as error:
        raise ValueError("a field is of the wrong type") from error
