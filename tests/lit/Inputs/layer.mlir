// 4 query and 2 KV heads of width 2, an MLP of width 7 and a vocabulary of 9, all with biases.
!x = !torch.vtensor<[1,?,5],f32>
!q = !torch.vtensor<[1,4,?,2],f32>
!kv = !torch.vtensor<[1,2,?,2],f32>
!list = !torch.vtensor<[?],si64>
func.func @layer(%x: !x, %indices: !list {kvpass.role = "indices"}) -> !torch.vtensor<[1,?,9],f32> {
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
  %k_shape = torch.prim.ListConstruct %int1, %int-1, %int2, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %k_split = torch.aten.view %k_row, %k_shape : !torch.vtensor<[1,?,4],f32>, !torch.list<int> -> !torch.vtensor<[1,?,2,2],f32>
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
  %by_token = torch.aten.permute %out, %swap : !q, !torch.list<int> -> !torch.vtensor<[1,?,4,2],f32>
  %row = torch.prim.ListConstruct %int1, %int-1, %int8 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %joined = torch.aten.view %by_token, %row : !torch.vtensor<[1,?,4,2],f32>, !torch.list<int> -> !torch.vtensor<[1,?,8],f32>
  %o_weight = torch.operator "kvpass.parameter"() {key = "o_weight"} : () -> !torch.vtensor<[5,8],f32>
  %o_bias = torch.operator "kvpass.parameter"() {key = "o_bias"} : () -> !torch.vtensor<[5],f32>
  %attended = torch.aten.linear %joined, %o_weight, %o_bias
      : !torch.vtensor<[1,?,8],f32>, !torch.vtensor<[5,8],f32>, !torch.vtensor<[5],f32> -> !torch.vtensor<[1,?,5],f32>
  %y = torch.aten.add.Tensor %x, %attended, %int1 : !x, !x, !torch.int -> !x
  %up_weight = torch.operator "kvpass.parameter"() {key = "up_weight"} : () -> !torch.vtensor<[7,5],f32>
  %up_bias = torch.operator "kvpass.parameter"() {key = "up_bias"} : () -> !torch.vtensor<[7],f32>
  %inner = torch.aten.linear %y, %up_weight, %up_bias
      : !torch.vtensor<[1,?,5],f32>, !torch.vtensor<[7,5],f32>, !torch.vtensor<[7],f32> -> !torch.vtensor<[1,?,7],f32>
  %active = torch.aten.relu %inner : !torch.vtensor<[1,?,7],f32> -> !torch.vtensor<[1,?,7],f32>
  %down_weight = torch.operator "kvpass.parameter"() {key = "down_weight"} : () -> !torch.vtensor<[5,7],f32>
  %down_bias = torch.operator "kvpass.parameter"() {key = "down_bias"} : () -> !torch.vtensor<[5],f32>
  %outer = torch.aten.linear %active, %down_weight, %down_bias
      : !torch.vtensor<[1,?,7],f32>, !torch.vtensor<[5,7],f32>, !torch.vtensor<[5],f32> -> !torch.vtensor<[1,?,5],f32>
  %z = torch.aten.add.Tensor %y, %outer, %int1 : !x, !x, !torch.int -> !x
  %head_weight = torch.operator "kvpass.parameter"() {key = "head_weight"} : () -> !torch.vtensor<[9,5],f32>
  %head_bias = torch.operator "kvpass.parameter"() {key = "head_bias"} : () -> !torch.vtensor<[9],f32>
  %logits = torch.aten.linear %z, %head_weight, %head_bias
      : !torch.vtensor<[1,?,5],f32>, !torch.vtensor<[9,5],f32>, !torch.vtensor<[9],f32> -> !torch.vtensor<[1,?,9],f32>
  return %logits : !torch.vtensor<[1,?,9],f32>
}
