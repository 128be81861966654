// RUN: kvpass-opt %s --simplify --split-input-file | FileCheck %s

// CHECK-LABEL: @one_spelling
// CHECK-NOT: torch.aten.contiguous
// CHECK: %[[SWAPPED:[^ ]*]] = torch.aten.permute %arg0
// CHECK: torch.constant.int -1
// CHECK: %[[ROW:[^ ]*]] = torch.aten.view %[[SWAPPED]]
// CHECK-NEXT: return %[[ROW]]
!q = !torch.vtensor<[1,4,?,8],f32>
!swapped = !torch.vtensor<[1,?,4,8],f32>
!row = !torch.vtensor<[1,?,32],f32>
func.func @one_spelling(%q: !q) -> !row {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int32 = torch.constant.int 32
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %0 = torch.aten.contiguous %q, %int0 : !q, !torch.int -> !q
  %1 = torch.aten.transpose.int %0, %int1, %int2 : !q, !torch.int, !torch.int -> !swapped
  %shape = torch.prim.ListConstruct %int1, %tokens, %int32 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %2 = torch.aten.reshape %1, %shape : !swapped, !torch.list<int> -> !row
  return %2 : !row
}

// -----

// These have their operand's type, but are no copies.
// CHECK-LABEL: @near_misses
// CHECK: torch.aten.slice.Tensor
// CHECK: torch.aten.dropout
!q = !torch.vtensor<[1,4,?,8],f32>
func.func @near_misses(%q: !q) -> !q {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %half = torch.constant.float 0.5
  %0 = torch.aten.slice.Tensor %q, %int2, %int1, %none, %int1 : !q, !torch.int, !torch.int, !torch.none, !torch.int -> !q
  %1 = torch.aten.dropout %0, %half, %true : !q, !torch.float, !torch.bool -> !q
  return %1 : !q
}
