// RUN: kvpass-opt %s --inject-positions -o %t 2>&1 | FileCheck %s --check-prefix=LOG
// RUN: FileCheck %s --input-file %t
// RUN: kvpass-opt %t --inject-positions | diff - %t

// LOG: inject-positions: 3 counts of the tokens replaced
// CHECK: func.func @counts(%arg0: {{.*}}, %arg1: !torch.vtensor<[?],si64> {kvpass.role = "positions"})
// CHECK: %[[FROM_ONE:[^ ]*]] = torch.aten.add.Scalar %arg1, %int1
// CHECK: %[[FROM_TWO:[^ ]*]] = torch.aten.add.Scalar %arg1, %int2
// CHECK: %[[ROWS:[^ ]*]] = torch.aten.index_select {{.*}}, %[[FROM_TWO]]
// A count that starts at the number of tokens is no position, and neither are a table's last rows.
// CHECK: %[[LATE:[^ ]*]] = torch.aten.arange.start
// CHECK: %[[LAST:[^ ]*]] = torch.aten.slice.Tensor
// CHECK: return {{[^ ]*}}, %arg1, %[[FROM_ONE]], %[[ROWS]], %[[LATE]], %[[LAST]]
!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
!table = !torch.vtensor<[66,8],f32>
!rows = !torch.vtensor<[?,8],f32>
func.func @counts(%q: !q) -> (!q, !list, !list, !rows, !list, !rows) {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %count = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %shape = torch.prim.ListConstruct %tokens : (!torch.int) -> !torch.list<int>
  %ones = torch.aten.ones %shape, %int4, %none, %none, %none : !torch.list<int>, !torch.int, !torch.none, !torch.none, !torch.none -> !list
  %sums = torch.aten.cumsum %ones, %int0, %none : !list, !torch.int, !torch.none -> !list
  %table = torch.operator "kvpass.parameter"() {key = "table"} : () -> !table
  %end = torch.aten.add.int %tokens, %int2 : !torch.int, !torch.int -> !torch.int
  %rows = torch.aten.slice.Tensor %table, %int0, %int2, %end, %int1 : !table, !torch.int, !torch.int, !torch.int, !torch.int -> !rows
  %double = torch.aten.add.int %tokens, %tokens : !torch.int, !torch.int -> !torch.int
  %late = torch.aten.arange.start %tokens, %double, %none, %none, %none, %none
      : !torch.int, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %back = torch.aten.neg.int %tokens : !torch.int -> !torch.int
  %last = torch.aten.slice.Tensor %table, %int0, %back, %none, %int1 : !table, !torch.int, !torch.int, !torch.none, !torch.int -> !rows
  %out = torch.operator "kvpass.attention"(%q, %q, %q) {head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true}
      : (!q, !q, !q) -> !q
  return %out, %count, %sums, %rows, %late, %last : !q, !list, !list, !rows, !list, !rows
}
