// RUN: kvpass-opt %s --replicate-kv-heads=repeat=2 2>%t | FileCheck %s
// RUN: FileCheck %s --check-prefix=LOG --input-file %t

// A norm across all heads needs the keys as they were, so they are copied after it. The values are not normed.
// LOG: heads are copied after aten.div.Tensor
// CHECK: torch.aten.linear {{.*}} -> !torch.vtensor<[1,?,4],f32>
// CHECK: %[[NORMED:[^ ]*]] = torch.aten.div.Tensor
// CHECK: torch.aten.index_select %[[NORMED]]
// CHECK: torch.aten.linear {{.*}} -> !torch.vtensor<[1,?,8],f32>
// CHECK: head_map = [0, 1, 2, 3]
!x = !torch.vtensor<[1,?,5],f32>
!q = !torch.vtensor<[1,4,?,2],f32>
!kv = !torch.vtensor<[1,2,?,2],f32>
!list = !torch.vtensor<[?],si64>
func.func @normed_keys(%x: !x, %indices: !list {kvpass.role = "indices"}) -> !q {
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %int4 = torch.constant.int 4
  %int8 = torch.constant.int 8
  %swap = torch.prim.ListConstruct %int0, %int2, %int1, %int3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %q_weight = torch.operator "kvpass.parameter"() {key = "q_weight"} : () -> !torch.vtensor<[8,5],f32>
  %q_bias = torch.operator "kvpass.parameter"() {key = "q_bias"} : () -> !torch.vtensor<[8],f32>
  %q_row = torch.aten.linear %x, %q_weight, %q_bias
      : !torch.vtensor<[1,?,5],f32>, !torch.vtensor<[8,5],f32>, !torch.vtensor<[8],f32> -> !torch.vtensor<[1,?,8],f32>
  %q_shape = torch.prim.ListConstruct %int1, %int-1, %int4, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %q_split = torch.aten.view %q_row, %q_shape : !torch.vtensor<[1,?,8],f32>, !torch.list<int> -> !torch.vtensor<[1,?,4,2],f32>
  %q = torch.aten.permute %q_split, %swap : !torch.vtensor<[1,?,4,2],f32>, !torch.list<int> -> !torch.vtensor<[1,4,?,2],f32>
  %k_weight = torch.operator "kvpass.parameter"() {key = "k_weight"} : () -> !torch.vtensor<[4,5],f32>
  %k_bias = torch.operator "kvpass.parameter"() {key = "k_bias"} : () -> !torch.vtensor<[4],f32>
  %k_row = torch.aten.linear %x, %k_weight, %k_bias
      : !torch.vtensor<[1,?,5],f32>, !torch.vtensor<[4,5],f32>, !torch.vtensor<[4],f32> -> !torch.vtensor<[1,?,4],f32>
  %none = torch.constant.none
  %true = torch.constant.bool true
  %last = torch.prim.ListConstruct %int-1 : (!torch.int) -> !torch.list<int>
  %k_mean = torch.aten.mean.dim %k_row, %last, %true, %none
      : !torch.vtensor<[1,?,4],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[1,?,1],f32>
  %k_normed = torch.aten.div.Tensor %k_row, %k_mean : !torch.vtensor<[1,?,4],f32>, !torch.vtensor<[1,?,1],f32> -> !torch.vtensor<[1,?,4],f32>
  %k_shape = torch.prim.ListConstruct %int1, %int-1, %int2, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %k_split = torch.aten.view %k_normed, %k_shape : !torch.vtensor<[1,?,4],f32>, !torch.list<int> -> !torch.vtensor<[1,?,2,2],f32>
  %k = torch.aten.permute %k_split, %swap : !torch.vtensor<[1,?,2,2],f32>, !torch.list<int> -> !torch.vtensor<[1,2,?,2],f32>
  %v_weight = torch.operator "kvpass.parameter"() {key = "v_weight"} : () -> !torch.vtensor<[4,5],f32>
  %v_bias = torch.operator "kvpass.parameter"() {key = "v_bias"} : () -> !torch.vtensor<[4],f32>
  %v_row = torch.aten.linear %x, %v_weight, %v_bias
      : !torch.vtensor<[1,?,5],f32>, !torch.vtensor<[4,5],f32>, !torch.vtensor<[4],f32> -> !torch.vtensor<[1,?,4],f32>
  %v_shape = torch.prim.ListConstruct %int1, %int-1, %int2, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %v_split = torch.aten.view %v_row, %v_shape : !torch.vtensor<[1,?,4],f32>, !torch.list<int> -> !torch.vtensor<[1,?,2,2],f32>
  %v = torch.aten.permute %v_split, %swap : !torch.vtensor<[1,?,2,2],f32>, !torch.list<int> -> !torch.vtensor<[1,2,?,2],f32>
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !kv, !kv, !list) -> !q
  return %out : !q
}
