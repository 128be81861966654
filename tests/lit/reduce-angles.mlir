// RUN: kvpass-opt %s --reduce-angles --reduce-angles | FileCheck %s

// CHECK-LABEL: @angles
// CHECK: %[[TURNS:[^ ]*]] = torch.aten.floor
// CHECK-COUNT-2: torch.aten.sub.Tensor %{{[^ ]*}}, %[[TURNS]]
// CHECK: %[[REST:[^ ]*]] = torch.aten.sub.Tensor %{{[^ ]*}}, %[[TURNS]]
// CHECK-NEXT: torch.aten.cos %[[REST]]
// CHECK-NEXT: torch.aten.sin %[[REST]]
// An angle that does not come from the tokens is left alone.
// CHECK-NEXT: torch.aten.sin %arg1
!angles = !torch.vtensor<[1,?,8],f32>
!table = !torch.vtensor<[8],f32>
func.func @angles(%angles: !angles, %table: !table) -> (!angles, !angles, !table) {
  %cos = torch.aten.cos %angles : !angles -> !angles
  %sin = torch.aten.sin %angles : !angles -> !angles
  %fixed = torch.aten.sin %table : !table -> !table
  return %cos, %sin, %fixed : !angles, !angles, !table
}
