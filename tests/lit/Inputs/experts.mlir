!q = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!x = !torch.vtensor<[?,1,4],f32>
!ids = !torch.vtensor<[?,2],si64>
!both = !torch.vtensor<[?,2,10],f32>
!inner = !torch.vtensor<[?,2,5],f32>
!outer = !torch.vtensor<[?,2,4],f32>
!sum = !torch.vtensor<[?,4],f32>
func.func @mixture(%q: !q, %x: !x, %ids: !ids, %indices: !list {kvpass.role = "indices"}) -> (!q, !sum) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int5 = torch.constant.int 5
  %int10 = torch.constant.int 10
  %heads = torch.operator "kvpass.attention"(%q, %q, %q, %indices) {
      head_map = [0, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]} : (!q, !q, !q, !list) -> !q
  %gate_up = torch.operator "kvpass.parameter"() {key = "gate_up"} : () -> !torch.vtensor<[3,10,4],f32>
  %both = torch.operator "kvpass.expert_linear"(%x, %gate_up, %none, %ids) : (!x, !torch.vtensor<[3,10,4],f32>, !torch.none, !ids) -> !both
  %gate = torch.aten.slice.Tensor %both, %int2, %int0, %int5, %int1 : !both, !torch.int, !torch.int, !torch.int, !torch.int -> !inner
  %up = torch.aten.slice.Tensor %both, %int2, %int5, %int10, %int1 : !both, !torch.int, !torch.int, !torch.int, !torch.int -> !inner
  %active = torch.aten.silu %gate : !inner -> !inner
  %inner = torch.aten.mul.Tensor %active, %up : !inner, !inner -> !inner
  %down = torch.operator "kvpass.parameter"() {key = "down"} : () -> !torch.vtensor<[3,4,5],f32>
  %bias = torch.operator "kvpass.parameter"() {key = "bias"} : () -> !torch.vtensor<[3,4],f32>
  %outer = torch.operator "kvpass.expert_linear"(%inner, %down, %bias, %ids)
      : (!inner, !torch.vtensor<[3,4,5],f32>, !torch.vtensor<[3,4],f32>, !ids) -> !outer
  %choices = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %sum = torch.aten.sum.dim_IntList %outer, %choices, %false, %none : !outer, !torch.list<int>, !torch.bool, !torch.none -> !sum
  return %heads, %sum : !q, !sum
}
