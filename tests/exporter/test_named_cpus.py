"""`--arch` with a CPU that IREE knows."""

import pytest

import kvpass
from kvpass.artifact import host
from kvpass.artifact.manifest import read_manifest
from kvpass.exporter.rebuild import rebuild
from kvpass.targets.choice import find_target
from kvpass.targets.cpu.named_cpus import MACHINES, known_cpus
from support.matching import assert_matches
from support.stored import needs_x86


@needs_x86
@pytest.mark.parametrize(
    ("cpu", "machine", "kernels", "needed", "unneeded"),
    [
        ("znver4", "x86_64", "avx512vnni", "avx512_bf16 avx512vbmi gfni sse4a abm pni", "rdpru shstk pku"),
        ("arrowlake", "x86_64", "avx2", "avx_vnni bmi1 sse4_2", "avx512f avxifma"),
        ("knl", "x86_64", "avx2", "avx512f", "avx512bw"),
        ("nehalem", "x86_64", "portable", "popcnt lahf_lm", "avx"),
        ("neoverse-v2", "aarch64", "neoni8mm", "sve2 asimdhp atomics", "mte"),
        ("cortex-a53", "aarch64", "neon", "asimd", "asimddp"),
        ("riscv64", "riscv64", "", "m a f d c", "v"),
        ("spacemit-x60", "riscv64", "", "v zba zvl256b", "zvl128b svpbmt"),
    ],
)
def test_a_cpu_gets_the_best_kernels_that_it_runs(cpu, machine, kernels, needed, unneeded):
    found = find_target("cpu", cpu).description
    assert (found.arch, found.machine, found.kernels) == (cpu, machine, kernels)
    assert {*needed.split()} <= {*found.cpu_features} and {*unneeded.split()}.isdisjoint(found.cpu_features)


def test_what_no_host_could_show_is_switched_off():
    (features,) = (each for each in find_target("cpu", "arrowlake").flags if "cpu-features" in each)
    assert "-avxifma" in features and "+" not in features


def test_llvm_and_linux_agree_on_this_host():
    assert {*find_target("cpu", "host").description.cpu_features} <= host.host_cpu_features()


def test_risc_v_lists_its_features_as_one_word():
    lines = ["processor\t: 0", "isa\t\t: rv64imafdcv_zicsr_zba"]
    assert host.features_in(lines) == {*"imafdcv", "zicsr", "zba"}


def test_a_flag_adds_to_what_a_host_needs():
    found = find_target("cpu", "avx2", ["--iree-llvmcpu-target-cpu-features=+avx512bf16"]).description
    assert "avx512_bf16" in found.cpu_features and found.kernels == "avx2"


@pytest.mark.parametrize(
    ("name", "ending"), [("znver44", r"did you mean znver4\?"), ("help", "'help'"), ("", "''")]
)
def test_an_unknown_cpu(name, ending):
    with pytest.raises(kvpass.KVPassError, match=f"a CPU that IREE knows.*{ending}"):
        find_target("cpu", name)


@needs_x86
def test_a_module_for_a_named_cpu_matches_and_needs_its_features(tiny, compiled, monkeypatch):
    if "avx2" not in host.host_cpu_features():
        pytest.skip("it runs code for Haswell")
    assert_matches(compiled, model := tiny(num_hidden_layers=1), arch="haswell")
    assert (compiled(model, arch="haswell") / "avx2.o").is_file()
    lacking = host.host_cpu_features() - {"abm"}  # which only its generated code may use
    monkeypatch.setattr("kvpass.runtime.device.requirements.host_cpu_features", lambda: lacking)
    with pytest.raises(kvpass.KVPassError, match="needs abm, which this CPU lacks; export it here"):
        kvpass.load(compiled(model, arch="haswell"))


@pytest.mark.full
@needs_x86
@pytest.mark.parametrize(
    ("cpu", "elf_machine"), [("spacemit-x60", 243), ("neoverse-v2", 183), ("diamondrapids", 62)]
)
def test_other_cpus_compile_and_are_refused_here(tiny, tmp_path, cpu, elf_machine):
    folder = kvpass.export_model(tiny(num_hidden_layers=1), tmp_path / "out", arch=cpu)
    target = read_manifest(folder).target
    if cpu == "neoverse-v2":
        rebuild(folder)
        assert read_manifest(folder).target == target
    module = (folder / "model.vmfb").read_bytes()
    assert module[module.index(b"\x7fELF") + 18] == elf_machine
    if target.machine != "x86_64" or not host.host_cpu_features() >= {*target.cpu_features}:
        with pytest.raises(kvpass.KVPassError, match="export it here: kvpass export") as caught:
            kvpass.load(folder)
        assert "--arch" not in str(caught.value)


@pytest.mark.full
@pytest.mark.parametrize("machine", MACHINES)
def test_every_cpu_that_iree_lists_can_be_named(machine):
    names = [name for name in known_cpus(machine) if name != "generic"]
    assert len(names) > 20 and {find_target("cpu", name).description.machine for name in names} == {machine}
