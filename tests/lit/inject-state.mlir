// RUN: kvpass-opt %S/Inputs/hybrid.mlir --inject-kv-cache=context=100 --inject-state --inject-state -o %t
// RUN: FileCheck %s --input-file %t

// CHECK: pools = [{page_tokens = 64 : i64, window = 0 : i64}, {page_tokens = 0 : i64, window = 0 : i64}]
// CHECK: "kvpass.causal_conv"({{.*}}, %arg3, %arg4) {layer = 0 : i64}
// CHECK: "kvpass.delta_rule"({{.*}}, %arg3, %arg4) {layer = 1 : i64}

// RUN: kvpass-opt %t --offload-to-kernels=arch=portable | FileCheck %s --check-prefix=KERNELS
// KERNELS: flow.dispatch @kernels::@convolve_
// KERNELS-NOT: torch.aten.silu
// KERNELS: flow.dispatch @kernels::@scan_

// RUN: not kvpass-opt %S/Inputs/hybrid.mlir --inject-state 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: error: state shares the KV cache's page tables
