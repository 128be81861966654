// RUN: sed 's/STORED/bf16/' %s | kvpass-opt --offload-to-kernels=target=cuda | FileCheck %s

// The weight is in slabs, with its depth padded. A packed row has 3 terms of each of 2 slabs, and its factor.
// CHECK-LABEL: func.func @project
// CHECK: torch.aten.constant_pad_nd {{.*}} -> !torch.vtensor<[2,2,16,64],f32>
// CHECK: torch.aten.to.dtype {{.*}} -> !torch.vtensor<[4,1024],bf16>
// CHECK: flow.dispatch @pack_inputs_0_48x40::@pack_inputs_0_48x40_by_pack_inputs_bf16_0{{.*}}, i32) -> tensor<1x?x448xi8>
// CHECK: flow.dispatch @linear_1_48x40::@linear_1_48x40_by_project_row_bf16_0{{.*}}, i32) -> tensor<1x?x40xf32>
// The PTX is in the IR, with no blank left. The count of tokens chooses the function.
// CHECK: hal.executable.source private @linear_1_48x40
// CHECK-SAME: .version 8.0
// CHECK-NOT: <depth>
// CHECK: @linear_1_48x40_by_project_row_bf16_0 ordinal(0) {{.*}} condition(
// CHECK: arith.constant 1 : index
// CHECK: fallback(@linear_1_48x40_by_project_batch_bf16_1)
// CHECK: arith.constant 32 : index
// CHECK: fallback(@linear_1_48x40_by_project_tile_bf16_2)
// CHECK-NOT: stream.executable

// Near misses: f32 weights, and a card before sm_80.
// RUN: sed 's/STORED/f32/' %s | kvpass-opt --offload-to-kernels=target=cuda | FileCheck %s --check-prefix=PORTABLE
// RUN: sed 's/STORED/bf16/' %s | kvpass-opt --offload-to-kernels="target=cuda arch=sm_75" | FileCheck %s --check-prefix=PORTABLE
// PORTABLE-NOT: @pack_inputs_
// PORTABLE: stream.executable private
// PORTABLE-NOT: hal.executable.source

// And heads of 2 columns, between projections that are taken.
// RUN: sed 's/key = "\(.*_weight\)"/key = "\1", stored = "f16"/' %S/Inputs/layer.mlir \
// RUN:   | kvpass-opt --inject-kv-cache=context=50 --offload-to-kernels=target=cuda | FileCheck %s --check-prefix=NARROW
// NARROW: flow.dispatch {{.*}}_by_project_row_f16_0[
// NARROW: flow.dispatch {{.*}}::@write_cache_{{[0-9]+}}[
// NARROW: flow.dispatch {{.*}}::@attend_{{[0-9]+}}[
// NARROW: flow.dispatch {{.*}}_by_project_row_f16_0[

func.func @project(%x: !torch.vtensor<[1,?,48],f32>) -> !torch.vtensor<[1,?,40],f32> {
  %none = torch.constant.none
  %weight = torch.operator "kvpass.parameter"() {key = "w", stored = "STORED"} : () -> !torch.vtensor<[40,48],f32>
  %y = torch.aten.linear %x, %weight, %none
      : !torch.vtensor<[1,?,48],f32>, !torch.vtensor<[40,48],f32>, !torch.none -> !torch.vtensor<[1,?,40],f32>
  return %y : !torch.vtensor<[1,?,40],f32>
}
