// RUN: kvpass-opt %s --simplify --split-input-file | FileCheck %s

// CHECK-LABEL: @folded_heads
// CHECK: torch.aten.mean.dim {{.*}} -> !torch.vtensor<[?,3,1],f32>
// CHECK: torch.aten.mul.Tensor {{.*}} -> !torch.vtensor<[?,3,4],f32>
// CHECK-NOT: !torch.vtensor<[?,4],f32>
// CHECK-LABEL: @across_rows
// CHECK: torch.aten.mean.dim {{.*}} : !torch.vtensor<[?,4],f32>
!row = !torch.vtensor<[1,?,12],f32>
!folded = !torch.vtensor<[?,4],f32>
!means = !torch.vtensor<[?,1],f32>
func.func @folded_heads(%x: !row) -> !row {
  %true = torch.constant.bool true
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int4 = torch.constant.int 4
  %int12 = torch.constant.int 12
  %axis = torch.constant.int -1
  %rows = torch.prim.ListConstruct %int-1, %int4 : (!torch.int, !torch.int) -> !torch.list<int>
  %axes = torch.prim.ListConstruct %axis : (!torch.int) -> !torch.list<int>
  %whole = torch.prim.ListConstruct %int1, %int-1, %int12 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.reshape %x, %rows : !row, !torch.list<int> -> !folded
  %1 = torch.aten.mean.dim %0, %axes, %true, %none : !folded, !torch.list<int>, !torch.bool, !torch.none -> !means
  %2 = torch.aten.mul.Tensor %0, %1 : !folded, !means -> !folded
  %3 = torch.aten.reshape %2, %whole : !folded, !torch.list<int> -> !row
  return %3 : !row
}

// -----

!row = !torch.vtensor<[1,?,12],f32>
!folded = !torch.vtensor<[?,4],f32>
!means = !torch.vtensor<[1,4],f32>
func.func @across_rows(%x: !row) -> !row {
  %true = torch.constant.bool true
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int4 = torch.constant.int 4
  %int12 = torch.constant.int 12
  %axis = torch.constant.int 0
  %rows = torch.prim.ListConstruct %int-1, %int4 : (!torch.int, !torch.int) -> !torch.list<int>
  %axes = torch.prim.ListConstruct %axis : (!torch.int) -> !torch.list<int>
  %whole = torch.prim.ListConstruct %int1, %int-1, %int12 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.reshape %x, %rows : !row, !torch.list<int> -> !folded
  %1 = torch.aten.mean.dim %0, %axes, %true, %none : !folded, !torch.list<int>, !torch.bool, !torch.none -> !means
  %2 = torch.aten.mul.Tensor %0, %1 : !folded, !means -> !folded
  %3 = torch.aten.reshape %2, %whole : !folded, !torch.list<int> -> !row
  return %3 : !row
}

// -----

// The first split leaves nothing over, and the second does.
// CHECK-LABEL: @padding_and_splits
// CHECK-NOT: torch.aten.ones
// CHECK: torch.aten.tensor_split.indices"(%arg0
// CHECK-NOT: tensor_split
// CHECK: return %arg0,
!row = !torch.vtensor<[1,?,12],f32>
!mask = !torch.vtensor<[1,?,1],f32>
func.func @padding_and_splits(%x: !row) -> (!row, !row) {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %tokens = torch.aten.size.int %x, %int1 : !row, !torch.int -> !torch.int
  %shape = torch.prim.ListConstruct %int1, %tokens, %int1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.aten.ones %shape, %none, %none, %none, %none : !torch.list<int>, !torch.none, !torch.none, !torch.none, !torch.none -> !mask
  %masked = torch.aten.mul.Tensor %x, %ones : !row, !mask -> !row
  %at_end = torch.prim.ListConstruct %tokens : (!torch.int) -> !torch.list<int>
  %0 = torch.operator "torch.aten.tensor_split.indices"(%masked, %at_end, %int1) : (!row, !torch.list<int>, !torch.int) -> !torch.list<vtensor>
  %whole:2 = torch.prim.ListUnpack %0 : !torch.list<vtensor> -> !row, !row
  %at_one = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %1 = torch.operator "torch.aten.tensor_split.indices"(%masked, %at_one, %int1) : (!row, !torch.list<int>, !torch.int) -> !torch.list<vtensor>
  %first:2 = torch.prim.ListUnpack %1 : !torch.list<vtensor> -> !row, !row
  return %whole#0, %first#0 : !row, !row
}

// -----

// CHECK-LABEL: @weight_first
// CHECK: torch.aten.linear {{.*}} -> !torch.vtensor<[1,?,3],f32>
func.func @weight_first(%columns: !torch.vtensor<[1,12,?],f32>) -> !torch.vtensor<[1,3,?],f32> {
  %weight = torch.operator "kvpass.parameter"() {key = "weight"} : () -> !torch.vtensor<[3,12],f32>
  %0 = torch.aten.matmul %weight, %columns : !torch.vtensor<[3,12],f32>, !torch.vtensor<[1,12,?],f32> -> !torch.vtensor<[1,3,?],f32>
  return %0 : !torch.vtensor<[1,3,?],f32>
}
