"""Whatever numbers `iree-run-module` is given, the module stays inside its buffers."""

import shutil
import subprocess
from pathlib import Path

import iree._runtime_libs
import pytest

from kvpass.artifact.manifest import read_manifest
from support.families import FAMILIES
from support.stored import FORMATS, needs_x86

TOOL = Path(iree._runtime_libs.__file__).with_name("iree-run-module")  # the command is a script around this
# valgrind 3.19 never returns from a wait on io_uring, so IREE is told that there is none.
VALGRIND = ["strace", "-f", "-o", "/dev/null", "-e", "inject=io_uring_setup:error=ENOSYS"]
VALGRIND += ["valgrind", "--quiet", "--undef-value-errors=no", "--redzone-size=1024", "--error-exitcode=99"]


def as_input(values):
    return values if isinstance(values, str) else f"{len(values)}xi64={','.join(map(str, values))}"


def call(folder, watcher, function, *inputs):
    devices = ["--device=local-sync"] * read_manifest(folder).interface.devices
    files = ["--module=model.vmfb", "--parameters=model=model.irpa", f"--function={function}"]
    given = [f"--input={as_input(each)}" for each in inputs]
    done = subprocess.run(
        [*watcher, TOOL, *devices, *files, *given], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode in (0, 1) and "Invalid " not in done.stderr, done.stderr
    return done.returncode == 0


def highest(folder):
    """The largest token, slot, index and position."""
    sizes = read_manifest(folder).interface
    return [
        each - 1
        for each in (
            sizes.vocab_size,
            sizes.max_sequences,
            sizes.context,
            sizes.context + sizes.largest_shift,
        )
    ]


def assert_edges_run(folder, watcher):
    """In range, but with nothing stored before them, out of order, and some twice."""
    tops = highest(folder)
    assert call(folder, watcher, "forward", *([top] for top in tops), [0])
    assert call(
        folder, watcher, "forward", *([top, 0, top, top // 2, 0] for top in tops), [4, 0, 0, 2, 1, 3, 4]
    )
    assert call(folder, watcher, "forward", *([top, 0] for top in tops[:3]), [0, tops[3]], [1])
    width = read_manifest(folder).interface.embedding_width
    assert call(
        folder, watcher, "forward_embeddings", f"2x{width}xf32=nan", *([0, top] for top in tops[1:]), [1]
    )


@needs_x86
@pytest.mark.parametrize("name", ["1", "1-ring"])
def test_the_edges_of_the_ranges(name):
    assert_edges_run(FORMATS / name, [])


@pytest.mark.parametrize("count", [1, 3])
def test_whatever_is_out_of_range_fails_the_call(tiny, compiled, count):
    folder, zeros = compiled(tiny()), [0] * count
    for place, top in enumerate([*highest(folder), count - 1]):
        numbers = [[*zeros[1:], wrong] for wrong in (top + 1, -1, 2**31, 2**32, 2**63 - 1, -(2**63))]
        for wrong in [*numbers, "0xi64=", "i64=0", f"{count}xi32=0", f"1x{count}xi64=0"]:
            assert not call(folder, [], "forward", *[zeros] * place, wrong, *[zeros] * (4 - place)), wrong
    for inputs in (["-1", "0"], ["2", "0"], ["0", "1"], ["0", "-1"]):
        assert not call(folder, [], "read_cache", *inputs)
    for function, wrong in [
        ("run_initialize", "1x97xi64=0"),
        ("run_initialize", "1x0xi64="),
        ("run_forward", "1x1xi64=101"),
    ]:
        assert not call(folder, [], function, wrong)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"kv_dtype": "f16"}),
        ("llama", {"no_kernels": True}),
        ("mistral", {"devices": 3, "split": "tokens"}),
        ("gpt2", {"devices": 2}),
        ("gptj", {}),
        ("mixtral", {}),
    ],
    ids=str,
)
def test_the_edges_under_valgrind(tiny, compiled, family, options):
    """Without valgrind and strace, only a crash is seen. valgrind lacks AVX-512, hence portable kernels."""
    model_type, config = FAMILIES[family]
    folder = compiled(tiny(model_type, **config), arch="portable", max_sequences=2, **options)
    assert_edges_run(folder, VALGRIND if shutil.which("valgrind") and shutil.which("strace") else [])
