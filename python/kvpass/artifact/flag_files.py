"""prefill.flags and decode.flags: calls that stock IREE tools can make from inside the artifact's folder."""

from pathlib import Path

from kvpass.artifact.manifest import MODULE_FILE, PARAMETER_SCOPE, WEIGHTS_FILE
from kvpass.artifact.manifest_parts import Interface

_PROMPT_LENGTH = 64


def call_flags(interface: Interface, device_uri: str, indices: range) -> str:
    tokens = [index % interface.vocab_size for index in indices]
    lists = [tokens, [0] * len(indices), indices, indices, [len(indices) - 1]]
    flags = [
        *(f"--device={device_uri.format(number)}" for number in range(interface.devices)),
        f"--module={MODULE_FILE}",
        f"--parameters={PARAMETER_SCOPE}={WEIGHTS_FILE}",
        "--function=forward",
        *(f"--input={len(values)}xi64={','.join(map(str, values))}" for values in lists),
    ]
    return "\n".join(flags) + "\n"


def write_flag_files(folder: Path, interface: Interface, device_uri: str) -> None:
    length = min(_PROMPT_LENGTH, interface.context - 1)
    length = min(length, interface.ring_slack + 1) if interface.ring else length
    (folder / "prefill.flags").write_text(call_flags(interface, device_uri, range(max(length, 1))))
    (folder / "decode.flags").write_text(call_flags(interface, device_uri, range(length, length + 1)))
