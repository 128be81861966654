"""Whatever numbers `iree-run-module` is given, the module stays inside its buffers."""

import functools
import shutil
import subprocess
from pathlib import Path

import iree._runtime_libs
import numpy as np
import pytest

from kvpass.artifact.manifest import read_manifest
from kvpass.runtime.device.sizes import choose_sizes, table_stride
from support.commands import run_tool
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.stored import FORMATS, needs_x86
from support.tiny_models import load_reference, random_ids, reference_logits

TOOL = Path(iree._runtime_libs.__file__).with_name("iree-run-module")  # the command is a script around this
# valgrind 3.19 never returns from a wait on io_uring, so IREE is told that there is none.
VALGRIND = ["strace", "-f", "-o", "/dev/null", "-e", "inject=io_uring_setup:error=ENOSYS"]
VALGRIND += ["valgrind", "--quiet", "--undef-value-errors=no", "--redzone-size=1024", "--error-exitcode=99"]

# The tool makes one call, so this module makes two of it.
TABLE_THEN_FORWARD = """
!view = !vm.ref<!hal.buffer_view>
vm.module public @caller {
  vm.import private @module.write_table(i64, TYPES)
  vm.import private @module.forward(%a: !view, %b: !view, %c: !view, %d: !view, %e: !view) -> !view
  vm.func private @run(%slot: i64, %entries: !view,
      %a: !view, %b: !view, %c: !view, %d: !view, %e: !view) -> !view {
    vm.call @module.write_table(%slot, ENTRIES) : (i64, TYPES) -> ()
    %logits = vm.call @module.forward(%a, %b, %c, %d, %e) : (!view, !view, !view, !view, !view) -> !view
    vm.return %logits : !view
  }
  vm.export @run
}
"""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """caller(devices) is that module, which gives every device the same entries."""

    @functools.cache
    def make(devices):
        path = tmp_path_factory.mktemp("caller") / "caller.vmfb"
        source = TABLE_THEN_FORWARD.replace("TYPES", ", ".join(["!view"] * devices))
        source = source.replace("ENTRIES", ", ".join(["%entries"] * devices))
        done = run_tool("iree-compile", "-", "--compile-mode=vm", "-o", path, input=source)
        assert done.returncode == 0, done.stderr
        return path

    return make


def as_input(values):
    return values if isinstance(values, str) else f"{len(values)}xi64={','.join(map(str, values))}"


def call(folder, watcher, function, *inputs, flags=()):
    devices = ["--device=local-sync"] * read_manifest(folder).interface.devices
    files = ["--module=model.vmfb", "--parameters=model=model.irpa", f"--function={function}"]
    given = [f"--input={as_input(each)}" for each in inputs]
    done = subprocess.run(
        [*watcher, TOOL, *devices, *files, *flags, *given],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=120,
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


def table_sizes(folder):
    """The pages of each pool, and a slot's entries for each."""
    manifest = read_manifest(folder)
    sizes = choose_sizes(manifest, None, None, None)
    return sizes.pages, table_stride(manifest.pools, sizes.context)


def call_with_table(caller, folder, watcher, table, *lists, flags=()):
    """For the last slot."""
    entries = f"{table.size}xi32={','.join(map(str, table.flat))}"
    slot = str(highest(folder)[1])
    return call(
        folder,
        watcher,
        "run",
        slot,
        entries,
        *lists,
        flags=[f"--module={caller(read_manifest(folder).interface.devices)}", *flags],
    )


def assert_any_table_runs(caller, folder, watcher):
    """With pages just outside their pool, far outside, and the last one in every place."""
    (pages, stride), (token, slot, index, _) = table_sizes(folder), highest(folder)
    for numbers in ([-1, 2**31 - 1, -(2**31), 2**24], None):
        for shift in (0, 1):
            rows = [
                np.resize(np.roll(numbers, shift) if numbers else count - shift, stride) for count in pages
            ]
            for indices in ([index], [*range(0, index, 7), index]):
                lists = [[token] * len(indices), [slot] * len(indices), indices, indices, [len(indices) - 1]]
                assert call_with_table(caller, folder, watcher, np.array(rows), *lists)


@needs_x86
@pytest.mark.parametrize("name", ["1", "1-ring"])
def test_the_edges_of_the_ranges_in_format_1(name):
    assert_edges_run(FORMATS / name, [])


def test_the_edges_of_the_ranges(talker):
    assert_edges_run(talker, [])


@pytest.fixture(
    params=[
        {},
        {"no_kernels": True},
        pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def two_pools(request, tiny, compiled):
    """A checkpoint with a sliding layer and a full one, and an artifact with several pages to a sequence."""
    checkpoint = tiny("gemma2", **FAMILIES["gemma2"][1] | {"max_position_embeddings": 200})
    return checkpoint, compiled(checkpoint, max_sequences=2, **request.param)


def test_a_shuffled_page_table_changes_no_logit(caller, two_pools, tmp_path):
    (checkpoint, folder), ids, indices = two_pools, random_ids(200), range(200)
    (pages, stride), output = table_sizes(folder), tmp_path / "logits.npy"
    table = np.array([np.random.default_rng(count).permutation(count)[:stride] for count in pages])
    lists = [ids, [1] * 200, indices, indices, indices]
    assert call_with_table(caller, folder, [], table, *lists, flags=[f"--output=@{output}"])
    expected = reference_logits(load_reference(checkpoint), ids)
    np.testing.assert_allclose(np.load(output), expected, rtol=0, atol=TINY_BOUND)


def test_a_page_table_may_hold_any_numbers(caller, two_pools):
    assert_any_table_runs(caller, two_pools[1], [])


def test_a_page_table_of_another_size_or_slot_is_refused(two_pools):
    pages, stride = table_sizes(folder := two_pools[1])
    count, devices = len(pages) * stride, read_manifest(folder).interface.devices
    assert call(folder, [], "write_table", "1", *[f"{count}xi32=0"] * devices)
    for slot in (-1, 2, 2**32):
        assert not call(folder, [], "write_table", str(slot), *[f"{count}xi32=0"] * devices)
    for entries in (
        f"{count - 1}xi32=0",
        f"{count + 1}xi32=0",
        "0xi32=",
        f"{count}xi8=0",
        f"1x{count}xi32=0",
    ):
        assert not call(folder, [], "write_table", "1", *[entries] * devices)


def test_pages_outside_their_pool_are_not_copied(two_pools):
    folder = two_pools[1]
    caches, (pages, _) = read_manifest(folder).caches, table_sizes(folder)
    for number, tensor in {each.pool: (at, each) for at, each in enumerate(caches)}.values():
        count, size = pages[tensor.pool], tensor.byte_size
        wrong = [(count, 1), (count - 1, 2), (0, count + 1), (-1, 1), (-1, 2), (0, 0), (1, -1), (2**32, 1)]
        wrong += [(1, 2**63 - 1), (2**63 - 1, 1), (-(2**63), 1), (0, 2**32 + 1)]
        for first, length in [(0, count), (count - 1, 1), *wrong]:
            run, is_inside = [str(number), str(first), str(length)], (first, length) not in wrong
            assert call(folder, [], "read_pages", *run) == is_inside, run
            assert call(folder, [], "write_pages", *run, f"&{(count + 1) * size}xi8=1") == is_inside, run
        assert not call(folder, [], "write_pages", str(number), "0", "2", f"&{2 * size - 1}xi8=1")
    for number in (-1, len(caches), 2**32):
        assert not call(folder, [], "read_pages", str(number), "0", "1")
        assert not call(folder, [], "write_pages", str(number), "0", "1", f"&{size}xi8=1")


@needs_x86
def test_format_1_copies_no_cache_out_of_range():
    assert call(FORMATS / "1", [], "read_cache", "0", "1")
    for inputs in (["-1", "0"], ["1", "0"], ["0", "2"], ["0", "-1"]):
        assert not call(FORMATS / "1", [], "read_cache", *inputs)


@pytest.mark.parametrize("count", [1, 3])
def test_whatever_is_out_of_range_fails_the_call(tiny, compiled, count):
    folder, zeros = compiled(tiny()), [0] * count
    for place, top in enumerate([*highest(folder), count - 1]):
        numbers = [[*zeros[1:], wrong] for wrong in (top + 1, -1, 2**31, 2**32, 2**63 - 1, -(2**63))]
        for wrong in [*numbers, "0xi64=", "i64=0", f"{count}xi32=0", f"1x{count}xi64=0"]:
            assert not call(folder, [], "forward", *[zeros] * place, wrong, *[zeros] * (4 - place)), wrong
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
def test_the_edges_under_valgrind(caller, tiny, compiled, family, options):
    """Without valgrind and strace, only a crash is seen. valgrind lacks AVX-512, hence portable kernels."""
    model_type, config = FAMILIES[family]
    folder = compiled(tiny(model_type, **config), arch="portable", max_sequences=2, **options)
    watcher = VALGRIND if shutil.which("valgrind") and shutil.which("strace") else []
    assert_edges_run(folder, watcher)
    assert_any_table_runs(caller, folder, watcher)
