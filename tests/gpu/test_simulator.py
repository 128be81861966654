"""The stand-in CUDA driver itself: that it catches planted faults, and what its instructions compute."""

import ctypes
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from support.commands import run_tool
from support.simulated_cuda import TOOL, CudaError, call, launch, made_by, read_log, simulated


def kernel(body):
    """%t is the thread. %in, %out and %own are its words of the arguments and of shared memory."""
    return f"""
    .version 8.0
    .target sm_80
    .address_size 64
    .extern .shared .align 16 .b8 tile[];
    .visible .entry k(.param .u64 source, .param .u64 result) {{
      .reg .b32 %t, %own, %r<12>;
      .reg .b64 %in, %out, %d<4>;
      .reg .b16 %h<2>;
      .reg .pred %p<2>;
      mov.u32 %t, %tid.x;
      ld.param.u64 %in, [source];
      ld.param.u64 %out, [result];
      mad.wide.u32 %in, %t, 4, %in;
      mad.wide.u32 %out, %t, 4, %out;
      mov.u32 %own, tile;
      mad.lo.u32 %own, %t, 4, %own;
      {body}
      ret;
    }}"""


def run(body, threads=64, source=None, grid=1, shared=256, **settings):
    source = np.arange(threads, dtype=np.uint32) if source is None else source
    result = np.zeros(threads, np.uint32)
    launch(kernel(body), "k", grid, threads, source, result, shared=shared, **settings)
    return result


STORE_SHARED = "ld.global.u32 %r0, [%in]; st.shared.u32 [%own], %r0;"
COPY = "cp.async.ca.shared.global [%own], [%in], 4; cp.async.commit_group;"
WAIT = "cp.async.wait_group 0;"


def read_partner(distance):
    return f"xor.b32 %r1, %own, {4 * distance}; ld.shared.u32 %r2, [%r1]; st.global.u32 [%out], %r2;"


@pytest.mark.parametrize(
    ("before", "needed", "distance"),
    [
        (STORE_SHARED, "bar.sync 0;", 32),
        (STORE_SHARED + "bar.warp.sync -1;", "bar.sync 0;", 32),
        (STORE_SHARED, "bar.warp.sync -1;", 1),
        (COPY, WAIT, 0),
        (COPY + "cp.async.wait_group 1;", WAIT, 0),
        (COPY + "bar.sync 0;" + WAIT, "bar.sync 0;", 32),
    ],
)
def test_a_read_needs_its_barrier(before, needed, distance):
    assert run(before + needed + read_partner(distance)).tolist() == [each ^ distance for each in range(64)]
    with pytest.raises(CudaError, match=r"race: .*shared address .*\(k, line \d+ of the PTX"):
        run(before + read_partner(distance))


def test_overwriting_what_another_warp_reads_needs_a_barrier():
    start, overwrite = STORE_SHARED + "bar.sync 0;" + read_partner(32), "st.shared.u32 [%own], 77;"
    assert run(start + "bar.sync 0;" + overwrite)[0] == 32
    with pytest.raises(CudaError, match="race"):
        run(start + overwrite)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "ld.global.u32 %r0, [%in+4];",
            "ILLEGAL_ADDRESS: 4 bytes at offset 256 overrun .* of 256 .*thread 63",
        ),
        ("st.global.u32 [%out+4], 0;", "ILLEGAL_ADDRESS: .* overrun"),
        ("st.u32 [%out+-4], 0;", "ILLEGAL_ADDRESS"),
        ("st.shared.u32 [%own+4], 0;", "ILLEGAL_ADDRESS: 4 bytes at 256 are outside"),
        (".local .b32 x[2]; ld.local.u32 %r0, [x+8];", "ILLEGAL_ADDRESS"),
        ("ld.global.v2.u32 {%r0, %r1}, [%in];", "MISALIGNED_ADDRESS"),
        ("cp.async.cg.shared.global [tile], [%in+4], 16;", "MISALIGNED_ADDRESS"),
        ("setp.lt.u32 %p0, %t, 7; @%p0 bra $L; bar.sync 0; ret; $L: bar.sync 0;", "deadlock"),
        ("wgmma.fence.sync.aligned;", "INVALID_PTX: unknown instruction `wgmma.fence.sync.aligned`"),
        ("add.sat.s32 %r0, %t, %t;", "INVALID_PTX: unknown instruction `add.sat.s32`"),
        ("mov.u32 %r0, %clock;", "INVALID_PTX: unknown name `%clock`"),
    ],
)
def test_a_planted_fault(body, message):
    with pytest.raises(CudaError, match=message):
        run(body)


@pytest.mark.parametrize(
    ("allowed", "refused", "message"),
    [
        ({"grid": (1, 65535), "threads": 1}, {"grid": (1, 65536)}, "grid of 65536 in y"),
        ({"grid": 65536, "threads": 1}, {"grid": 0}, "grid of 0 in x"),
        ({"threads": 1024}, {"threads": 1025}, "block of 1025"),
        ({"shared": 99 * 1024, "arch": "sm_86"}, {"shared": 99 * 1024 + 1, "arch": "sm_86"}, "has 99 KiB"),
        ({"shared": 163 * 1024}, {"shared": 164 * 1024}, "has 163 KiB"),
        ({"arch": "sm_120"}, {"arch": "sm_75"}, "PTX for sm_80 does not run on sm_75"),
        ({"ptx": 8.0}, {"ptx": 7.8}, "UNSUPPORTED_PTX_VERSION"),
        ({"memory": 1e-6}, {"memory": 3e-7}, "OUT_OF_MEMORY"),
    ],
    ids=str,
)
def test_a_cards_limits(allowed, refused, message):
    assert run("st.global.u32 [%out], 5;", **{"shared": 0} | allowed)[0] == 5
    with pytest.raises(CudaError, match=message):
        run("", **refused)


def test_contexts_keep_cards_apart():
    def launch_on(context, function, address):
        call("cuCtxSetCurrent", context)
        pointers = (ctypes.c_void_p * 2)(*[ctypes.addressof(address)] * 2)
        call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, pointers, None)

    with simulated(cards=2):
        call("cuCtxSetCurrent", None)
        with pytest.raises(CudaError, match="INVALID_CONTEXT"):
            made_by("cuMemAlloc_v2", 4)
        contexts, memory = [made_by("cuDevicePrimaryCtxRetain", card) for card in (0, 1)], []
        for context in contexts:
            call("cuCtxSetCurrent", context)
            memory.append(made_by("cuMemAlloc_v2", 4))
        module = made_by("cuModuleLoadData", kernel("st.global.u32 [%out], 1;").encode())
        function = made_by("cuModuleGetFunction", module, b"k")
        launch_on(contexts[1], function, memory[1])
        with pytest.raises(CudaError, match="loaded on card 1, but is launched on card 0"):
            launch_on(contexts[0], function, memory[0])
        with pytest.raises(CudaError, match="on card 1 touches the memory of card 0"):
            launch_on(contexts[1], function, memory[0])
        with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):  # a fault stays
            call("cuCtxSynchronize")
        for card, address in enumerate(memory):
            call("cuMemFree_v2", address)
            call("cuDevicePrimaryCtxRelease_v2", card)


@pytest.mark.parametrize(("backwards", "is_ordered", "last"), [("", 0, 2), (1, 0, 1), (1, 1, 2)])
def test_a_graph_run_backwards_shows_a_missing_dependency(backwards, is_ordered, last):
    """Two nodes fill one word, with 1 and with 2."""
    zero, word = ctypes.c_size_t(0), ctypes.c_uint32()
    with simulated(backwards=backwards):
        call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
        memory, graph, after = made_by("cuMemAlloc_v2", 4), made_by("cuGraphCreate", 0), (None, zero)
        for value in (1, 2):
            fill = struct.pack("QQIIQQ", memory.value, 0, value, 4, 1, 1)
            node = made_by("cuGraphAddMemsetNode", graph, *after, fill, None)
            after = ctypes.byref(node), ctypes.c_size_t(is_ordered)
        call("cuGraphLaunch", made_by("cuGraphInstantiate_v2", graph, None, None, zero), None)
        call("cuMemcpyDtoH_v2", ctypes.byref(word), memory, 4)
        call("cuMemFree_v2", memory)
        call("cuDevicePrimaryCtxRelease_v2", 0)
    assert word.value == last


def test_lanes_that_part_meet_again_at_a_shuffle():
    """The odd lanes loop, in a block that lies after the shuffle."""
    body = """
        mov.u32 %r0, 0; mov.u32 %r1, %t; and.b32 %r2, %t, 1; setp.eq.u32 %p0, %r2, 1; @%p0 bra $LOOP;
        $MEET: shfl.sync.bfly.b32 %r3|%p1, %r0, 1, 31, -1; st.global.u32 [%out], %r3; ret;
        $LOOP: add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra $LOOP; bra $MEET;
    """
    assert run(body).tolist() == [0 if t % 2 else (t + 1) * (t + 2) // 2 for t in range(64)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("prmt.b32 %r0, 0x33221100, 0xF7665544, 0xF143;", 0xFF114433),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("bfe.s32 %r0, 0x0F00, 8, 4;", 0xFFFFFFFF),
        ("bfe.u32 %r0, 0xF0000000, 28, 8;", 0xF),
        ("bfi.b32 %r0, 0xFF, 0x1000, 4, 4;", 0x10F0),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("shr.s32 %r0, -8, 40;", 0xFFFFFFFF),
        ("add.s32 %r1, 0xFFFFFFFF, 3; shr.u32 %r0, %r1, 1;", 1),
        ("mul.hi.s32 %r0, -2, 3;", 0xFFFFFFFF),
        ("mul.hi.u32 %r0, -2, 3;", 2),
        ("rem.s32 %r0, -7, 2;", 0xFFFFFFFF),
        ("dp4a.u32.s32 %r0, 0x02FF, 0x03FF, 300;", 51),
        ("cvt.s32.s8 %r0, 0x180;", 0xFFFFFF80),
        ("cvt.rzi.s32.f32 %r0, 0fCF800000;", 0x80000000),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rmi.f32.f32 %r0, 0fBF000000;", 0xBF800000),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000;", 0),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("cvt.rn.f16x2.f32 %r0, 0f3F800000, 0f47800000;", 0x3C007C00),
        ("sub.f16x2 %r0, 0x64056401, 0x64006400;", 0x45003C00),
        ("fma.rm.f32 %r0, 0f3F800000, 0f3F800000, 0fB0000000;", 0x3F7FFFFF),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000;", 0),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 2, %p0;", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 2, %p0;", 2),
        ("mov.pred %p0, -1; setp.lt.xor.s32 %p0, -1, 0, %p0; selp.u32 %r0, 1, 2, %p0;", 2),
        ("mov.b32 {%h0, %h1}, 0x11112222; mov.b32 %r0, {%h1, %h0};", 0x22221111),
        ("setp.lt.u32 %p0, %t, 3; vote.sync.ballot.b32 %r0, %p0, -1;", 7),
        ("shfl.sync.down.b32 %r0, %t, 9, 0x181F, -1;", 0),
        ("shfl.sync.idx.b32 %r0, %t, 9, 0x181F, -1;", 1),
        ("redux.sync.add.u32 %r0, %t, -1;", 496),
        ("red.shared.add.u32 [tile], 2; bar.sync 0; ld.shared.u32 %r0, [tile];", 63),  # from -1
    ],
)
def test_an_instruction_at_its_edges(body, expected):
    assert hex(run(body + "st.global.u32 [%out], %r0;", threads=32)[0]) == hex(expected)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_product_on_tensor_cores(name, dtype):
    """A[16, 16] and B[16, 8] lie row by row in shared memory, and C[16, 8] is stored likewise."""
    a, b = (np.random.default_rng(0).normal(size=shape).astype(dtype) for shape in ((16, 16), (16, 8)))
    body = "".join(f"cp.async.ca.shared.global [%own+{at}], [%in+{at}], 4;" for at in range(0, 768, 128))
    body += f"""
        cp.async.wait_all;
        bar.warp.sync -1;
        rem.u32 %r0, %t, 16; div.u32 %r1, %t, 16; mad.lo.u32 %r1, %r0, 2, %r1; mul.lo.u32 %r1, %r1, 16;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r2, %r3, %r4, %r5}}, [%r1];
        mul.lo.u32 %r0, %r0, 16;
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{%r6, %r7}}, [%r0+512];
        mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {{%r8, %r9, %r10, %r11}},
            {{%r2, %r3, %r4, %r5}}, {{%r6, %r7}}, {{0f3F800000, 0f3F800000, 0f3F800000, 0f3F800000}};
        mad.wide.u32 %out, %t, 4, %out;
        st.global.v2.f32 [%out], {{%r8, %r9}}; st.global.v2.f32 [%out+256], {{%r10, %r11}};
    """
    c = np.zeros((16, 8), np.float32)
    launch(kernel(body), "k", 1, 32, np.concatenate([a.ravel(), b.ravel()]), c, shared=768)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float) + 1, rtol=2e-7)


def test_the_tool_gives_a_command_its_cards_and_a_log(tmp_path):
    lister = f"{sys.prefix}/bin/iree-run-module"
    options = ["--arch", "sm_86", "--cards", "3", "--log", tmp_path / "log"]
    command = [sys.executable, TOOL, *options, lister, "--list_devices=cuda"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.count("cuda://") == 3
    assert ("cuDeviceGetCount", {}) in read_log(tmp_path / "log")


def test_irees_own_product_on_tensor_cores(tmp_path):
    """Its layout of the fragments was made for real cards, so it checks the one here from outside."""
    (tmp_path / "product.mlir").write_text("""
        func.func @product(%a: tensor<64x128xf16>, %b: tensor<128x64xf16>) -> tensor<64x64xf32> {
          %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
          %c = linalg.matmul ins(%a, %b : tensor<64x128xf16>, tensor<128x64xf16>)
              outs(%zeros : tensor<64x64xf32>) -> tensor<64x64xf32>
          return %c : tensor<64x64xf32>
        }""")
    flags = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
    run_tool("iree-compile", "product.mlir", *flags, "-o", "product.vmfb", cwd=tmp_path, check=True)
    assert b"mma.sync.aligned.m16n8k16" in (tmp_path / "product.vmfb").read_bytes()
    a, b = (np.random.default_rng(n).normal(size=(n, 192 - n)).astype(np.float16) for n in (64, 128))
    np.save(tmp_path / "a.npy", a), np.save(tmp_path / "b.npy", b)
    flags = ["--device=cuda", "--module=product.vmfb", "--input=@a.npy", "--input=@b.npy", "--output=@c.npy"]
    done = run_tool("python", TOOL, f"{sys.prefix}/bin/iree-run-module", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "c.npy"), a.astype(float) @ b.astype(float), atol=3e-5)
