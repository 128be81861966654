// RUN: kvpass-opt %s --split-input-file --inject-kv-cache=context=50 --offload-to-kernels=arch=portable | FileCheck %s

// Each column turns with its neighbour: (-x1, x0, -x3, x2).
// CHECK-LABEL: func.func @interleaved
// CHECK-NOT: torch.aten.{{neg|mul|add}}
// CHECK: flow.dispatch @kernels::@attend_
!row = !torch.vtensor<[1,?,4],f32>
!head = !torch.vtensor<[1,1,?,4],f32>
!list = !torch.vtensor<[?],si64>
func.func @interleaved(%x: !row, %cos: !row, %sin: !row, %indices: !list {kvpass.role = "indices"}) -> !head {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %weight = torch.operator "kvpass.parameter"() {key = "weight"} : () -> !torch.vtensor<[4,4],f32>
  %row = torch.aten.linear %x, %weight, %none : !row, !torch.vtensor<[4,4],f32>, !torch.none -> !row
  %negated = torch.aten.neg %row : !row -> !row
  %both = torch.prim.ListConstruct %row, %negated : (!row, !row) -> !torch.list<vtensor>
  %signed = torch.aten.cat %both, %int2 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[1,?,8],f32>
  %partners = torch.vtensor.literal(dense<[5, 0, 7, 2]> : tensor<4xsi64>) : !torch.vtensor<[4],si64>
  %turned = torch.aten.index_select %signed, %int2, %partners
      : !torch.vtensor<[1,?,8],f32>, !torch.int, !torch.vtensor<[4],si64> -> !row
  %0 = torch.aten.mul.Tensor %row, %cos : !row, !row -> !row
  %1 = torch.aten.mul.Tensor %turned, %sin : !row, !row -> !row
  %2 = torch.aten.add.Tensor %0, %1, %int1 : !row, !row, !torch.int -> !row
  %rotated = torch.aten.unsqueeze %2, %int1 : !row, !torch.int -> !head
  %value = torch.aten.unsqueeze %row, %int1 : !row, !torch.int -> !head
  %out = torch.operator "kvpass.attention"(%rotated, %rotated, %value, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!head, !head, !head, !list) -> !head
  return %out : !head
}

// -----

// The two pairs turn opposite ways, which the kernels' tables cannot say: (-x1, x0, x3, -x2).
// CHECK-LABEL: func.func @near_miss
// CHECK: torch.aten.add.Tensor
// CHECK: flow.dispatch @kernels::@attend_
!row = !torch.vtensor<[1,?,4],f32>
!head = !torch.vtensor<[1,1,?,4],f32>
!list = !torch.vtensor<[?],si64>
func.func @near_miss(%x: !row, %cos: !row, %sin: !row, %indices: !list {kvpass.role = "indices"}) -> !head {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %weight = torch.operator "kvpass.parameter"() {key = "weight"} : () -> !torch.vtensor<[4,4],f32>
  %row = torch.aten.linear %x, %weight, %none : !row, !torch.vtensor<[4,4],f32>, !torch.none -> !row
  %negated = torch.aten.neg %row : !row -> !row
  %both = torch.prim.ListConstruct %row, %negated : (!row, !row) -> !torch.list<vtensor>
  %signed = torch.aten.cat %both, %int2 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[1,?,8],f32>
  %partners = torch.vtensor.literal(dense<[5, 0, 3, 6]> : tensor<4xsi64>) : !torch.vtensor<[4],si64>
  %turned = torch.aten.index_select %signed, %int2, %partners
      : !torch.vtensor<[1,?,8],f32>, !torch.int, !torch.vtensor<[4],si64> -> !row
  %0 = torch.aten.mul.Tensor %row, %cos : !row, !row -> !row
  %1 = torch.aten.mul.Tensor %turned, %sin : !row, !row -> !row
  %2 = torch.aten.add.Tensor %0, %1, %int1 : !row, !row, !torch.int -> !row
  %rotated = torch.aten.unsqueeze %2, %int1 : !row, !torch.int -> !head
  %value = torch.aten.unsqueeze %row, %int1 : !row, !torch.int -> !head
  %out = torch.operator "kvpass.attention"(%rotated, %rotated, %value, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!head, !head, !head, !list) -> !head
  return %out : !head
}
