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

// -----

// CHECK-LABEL: @router
// CHECK-NOT: torch.aten.{{topk|gather|scatter|sort}}
// CHECK: torch.aten.amax {{.*}} -> !torch.vtensor<[?,2],f32>
// CHECK-NOT: torch.aten.{{topk|gather|scatter|sort}}
// CHECK: torch.aten.masked_fill.Scalar
// Along the tokens, it is no router's.
// CHECK: torch.aten.topk
!scores = !torch.vtensor<[?,5],f32>
!best = !torch.vtensor<[?,2],f32>
!ids = !torch.vtensor<[?,2],si64>
func.func @router(%scores: !scores) -> (!best, !scores, !torch.vtensor<[2,5],f32>) {
  %true = torch.constant.bool true
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %top:2 = torch.aten.topk %scores, %int2, %int1, %true, %true : !scores, !torch.int, !torch.int, !torch.bool, !torch.bool -> !best, !ids
  %best = torch.aten.gather %scores, %int1, %top#1, %true : !scores, !torch.int, !ids, !torch.bool -> !best
  %marked = torch.aten.scatter.value %scores, %int1, %top#1, %int0 : !scores, !torch.int, !ids, !torch.int -> !scores
  %across:2 = torch.aten.topk %scores, %int2, %int0, %true, %true
      : !scores, !torch.int, !torch.int, !torch.bool, !torch.bool -> !torch.vtensor<[2,5],f32>, !torch.vtensor<[2,5],si64>
  return %best, %marked, %across#0 : !best, !scores, !torch.vtensor<[2,5],f32>
}

// -----

// CHECK-LABEL: @gelu_and_a_near_miss
// CHECK: torch.aten.gelu %arg0
// CHECK-NOT: torch.aten.gelu
// CHECK: torch.aten.mul.Tensor %arg0
!x = !torch.vtensor<[?,5],f32>
func.func @gelu_and_a_near_miss(%x: !x) -> (!x, !x) {
  %one = torch.constant.int 1
  %half = torch.constant.float 0.5
  %root = torch.constant.float 0.70710678
  %halved = torch.aten.mul.Scalar %x, %half : !x, !torch.float -> !x
  %scaled = torch.aten.mul.Scalar %x, %root : !x, !torch.float -> !x
  %erf = torch.aten.erf %scaled : !x -> !x
  %sum = torch.aten.add.Scalar %erf, %one, %one : !x, !torch.int, !torch.int -> !x
  %gelu = torch.aten.mul.Tensor %halved, %sum : !x, !x -> !x
  %twice = torch.aten.mul.Tensor %x, %sum : !x, !x -> !x
  return %gelu, %twice : !x, !x
}

// -----

// CHECK-LABEL: @filled_in_two_parts
// CHECK: %[[PARTS:[^ ]*]] = torch.prim.ListConstruct %arg1, %arg2
// CHECK: torch.aten.cat %[[PARTS]]
!whole = !torch.vtensor<[?,4],f32>
!half = !torch.vtensor<[?,2],f32>
func.func @filled_in_two_parts(%empty: !whole, %left: !half, %right: !half) -> !whole {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %0 = torch.aten.slice_scatter %empty, %left, %int1, %int0, %int2, %int1 : !whole, !half, !torch.int, !torch.int, !torch.int, !torch.int -> !whole
  %1 = torch.aten.slice_scatter %0, %right, %int1, %int2, %int4, %int1 : !whole, !half, !torch.int, !torch.int, !torch.int, !torch.int -> !whole
  return %1 : !whole
}
