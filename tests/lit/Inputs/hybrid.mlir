// A convolution of 2 key heads and 4 value heads, all 2 wide; the delta rule; and then attention.
!x = !torch.vtensor<[1,?,5],f32>
!row = !torch.vtensor<[1,?,12],f32>
!keys = !torch.vtensor<[1,?,2,2],f32>
!values = !torch.vtensor<[1,?,4,2],f32>
!beta = !torch.vtensor<[1,?,4],f32>
!decay = !torch.vtensor<[1,?,4,1],f32>
!head = !torch.vtensor<[1,5,?,1],f32>
!list = !torch.vtensor<[?],si64>
func.func @hybrid(%x: !x, %beta: !beta, %decay: !decay, %indices: !list {kvpass.role = "indices"}) -> !head {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %int4 = torch.constant.int 4
  %int5 = torch.constant.int 5
  %int8 = torch.constant.int 8
  %int12 = torch.constant.int 12
  %in = torch.operator "kvpass.parameter"() {key = "in"} : () -> !torch.vtensor<[12,5],f32>
  %taps = torch.operator "kvpass.parameter"() {key = "taps"} : () -> !torch.vtensor<[3,12],f32>
  %row = torch.aten.linear %x, %in, %none : !x, !torch.vtensor<[12,5],f32>, !torch.none -> !row
  %mixed = torch.operator "kvpass.causal_conv"(%row, %taps, %none, %int1)
      : (!row, !torch.vtensor<[3,12],f32>, !torch.none, !torch.int) -> !row
  %active = torch.aten.silu %mixed : !row -> !row
  %k_row = torch.aten.slice.Tensor %active, %int2, %int0, %int4, %int1 : !row, !torch.int, !torch.int, !torch.int, !torch.int -> !beta
  %v_row = torch.aten.slice.Tensor %active, %int2, %int4, %int12, %int1
      : !row, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[1,?,8],f32>
  %k_shape = torch.prim.ListConstruct %int1, %int-1, %int2, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %v_shape = torch.prim.ListConstruct %int1, %int-1, %int4, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %k = torch.aten.view %k_row, %k_shape : !beta, !torch.list<int> -> !keys
  %v = torch.aten.view %v_row, %v_shape : !torch.vtensor<[1,?,8],f32>, !torch.list<int> -> !values
  %heads = torch.operator "kvpass.delta_rule"(%k, %k, %v, %decay, %beta) : (!keys, !keys, !values, !decay, !beta) -> !values
  %flat = torch.prim.ListConstruct %int1, %int-1, %int8 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %joined = torch.aten.view %heads, %flat : !values, !torch.list<int> -> !torch.vtensor<[1,?,8],f32>
  %out = torch.operator "kvpass.parameter"() {key = "out"} : () -> !torch.vtensor<[5,8],f32>
  %y = torch.aten.linear %joined, %out, %none : !torch.vtensor<[1,?,8],f32>, !torch.vtensor<[5,8],f32>, !torch.none -> !x
  %split = torch.prim.ListConstruct %int1, %int-1, %int5, %int1 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %swap = torch.prim.ListConstruct %int0, %int2, %int1, %int3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %by_token = torch.aten.view %y, %split : !x, !torch.list<int> -> !torch.vtensor<[1,?,5,1],f32>
  %q = torch.aten.permute %by_token, %swap : !torch.vtensor<[1,?,5,1],f32>, !torch.list<int> -> !head
  %result = torch.operator "kvpass.attention"(%q, %q, %q, %indices) {
      head_map = [0, 1, 2, 3, 4], original_kv_heads = 5, scale = 1.0, causal = true, optional_operands = ["indices"]}
      : (!head, !head, !head, !list) -> !head
  return %result : !head
}
