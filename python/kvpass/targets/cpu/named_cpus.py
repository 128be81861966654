"""Asks IREE about a CPU that LLVM names, and says in Linux's words what a host must have to run its code."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from kvpass.targets.iree_tool import run_on_empty_module

MACHINES = ("x86_64", "aarch64", "riscv64")

# Only intrinsics use these, and virtual machines hide many of them.
_X86_UNUSED = re.compile(
    r"64bit|aes|vaes|cldemote|clflushopt|clwb|clzero|cmpccxadd|crc32|enqcmd|fsgsbase|fxsr|hreset|invpcid"
    r"|(wide)?kl|lwp|movdir.*|(amx-)?movrs|mwaitx|pconfig|pku|prefetchi|prfchw|ptwrite|raoint|rdpid|rdpru"
    r"|rdrnd|rdseed|rtm|serialize|sgx|sha|sha512|shstk|sm3|sm4|tsxldtrk|uintr|usermsr|waitpkg|wbnoinvd|x87"
    r"|xsave.*|avx512vp2intersect"
)
# /proc/cpuinfo does not list these, so no host could show that it has them.
_X86_UNLISTED = re.compile(
    r"amx-(avx512|complex|fp8|fp16|tf32)|avx10.*|avx512bmm|avxifma|avxneconvert|avxvnniint.*"
    r"|ccmp|cf|egpr|jmpabs|ndd|nf|ppx|push2pop2|zu"
)
_X86_NAMES = {
    "bmi": "bmi1",
    "lzcnt": "abm",
    "pclmul": "pclmulqdq",
    "sahf": "lahf_lm",
    "sse3": "pni",
    "avxvnni": "avx_vnni",
    **{
        f"avx512{each}": f"avx512_{each}" for each in ("bf16", "bitalg", "fp16", "vbmi2", "vnni", "vpopcntdq")
    },
}
# LLVM's names and Linux's, for features that generated code may use. Most others are for the OS.
_ARM_NAMES = {
    "fp-armv8": "fp",
    "neon": "asimd",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "rdm": "asimdrdm",
    "lse": "atomics",
    "rcpc": "lrcpc",
    "complxnum": "fcma",
    "fptoint": "frint",
    "sve-b16b16": "sveb16b16",
    **{each: each for each in ("bf16", "i8mm", "sha3", "sve", "sve2", "sve2p1", "sme", "sme2")},
    **{each: each for each in ("cssc", "faminmax", "hbc", "lut", "mops")},
    **dict.fromkeys(("v8.8a", "v8.9a", "v9.3a", "v9.4a", "v9.5a", "v9.6a"), "mops"),
}
_RISCV_USED = re.compile(r"[mafdcv]|zb.*|zcb|zf.*|zicond|zvbb|zvbc|zvkb|zvf.*|zvl(?!(32|64|128)b).*|x.*")


def cpu_flags(machine: str, cpu: str, features: str) -> list[str]:
    flags = [
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={machine}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={cpu}",
    ]
    return flags + [f"--iree-llvmcpu-target-cpu-features={features}"] * bool(features)


@cache
def _ask(*flags: str) -> tuple[str, str]:
    done = run_on_empty_module(["--iree-hal-target-device=local", "--compile-to=preprocessing", *flags])
    return done.stdout, done.stderr


def known_cpus(machine: str) -> list[str]:
    """IREE lists them for one that it does not know."""
    listed = re.search(r"List of accepted CPUs: (.*)", _ask(*cpu_flags(machine, "unknown", ""))[1])
    return listed[1].split(", ") if listed else []


def llvm_features(flags: Sequence[str]) -> set[str] | None:
    """Those that `iree-compile` uses with these flags; None if it does not know the CPU or a feature."""
    output, errors = _ask(*flags)
    listed = re.search(r'cpu_features = "([^"]*)"', output)
    if not listed or "Unknown CPU" in errors or "not a recognized" in errors:
        return None
    is_on = {each[1:]: each[0] == "+" for each in filter(None, listed[1].split(","))}  # the last one counts
    return {name for name in is_on if is_on[name]}


def unlisted(machine: str, features: Iterable[str]) -> list[str]:
    return sorted(filter(_X86_UNLISTED.fullmatch, features)) if machine == "x86_64" else []


def as_in_cpuinfo(machine: str, features: Iterable[str]) -> set[str]:
    if machine == "x86_64":
        used = (each for each in features if not _X86_UNUSED.fullmatch(each))
        return {_X86_NAMES.get(each) or re.sub(r"[-.]", "_", each) for each in used}
    if machine == "aarch64":
        return {_ARM_NAMES[each] for each in features if each in _ARM_NAMES}
    return set(filter(_RISCV_USED.fullmatch, features))
