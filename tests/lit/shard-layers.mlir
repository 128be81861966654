// RUN: kvpass-opt %s --shard="shares=1,2 split=layers" --shard="shares=1,2 split=layers" --inject-kv-cache -o %t
// RUN: FileCheck %s --input-file %t
// RUN: kvpass-opt %t --lower-attention | FileCheck %s --check-prefix=LOWERED

// The cut is after the first layer's MLP, and before the second's norm. Caches keep the model's numbers.
// CHECK: "kvpass.write_cache"{{.*}}name = "cache.0"{{.*}}kvpass.device = 0
// CHECK: torch.aten.relu {{.*}}kvpass.device = 0
// CHECK-NEXT: %[[RESIDUAL:[0-9]+]] = torch.aten.add.Tensor {{.*}}kvpass.device = 0
// CHECK-NEXT: %[[SENT:[0-9]+]] = torch.operator "kvpass.send"(%[[RESIDUAL]]) {kvpass.device = 1
// CHECK-NEXT: torch.aten.tanh %[[SENT]] {kvpass.device = 1
// CHECK-NOT: "kvpass.send"
// CHECK: "kvpass.write_cache"{{.*}}name = "cache.1"{{.*}}kvpass.device = 1
// CHECK-NOT: "kvpass.send"
// CHECK: "kvpass.attention"{{.*}}name = "cache.1"{{.*}}kvpass.device = 1{{.*}}reads_layer = 1
// The output head is back on the first device.
// CHECK-NEXT: %[[BACK:[0-9]+]] = torch.operator "kvpass.send"{{.*}}kvpass.device = 0
// CHECK-NEXT: torch.aten.linear %[[BACK]], {{.*}}kvpass.device = 0

// LOWERED-NOT: kvpass.send
// LOWERED: flow.tensor.transfer {{.*}}1x1x?x8xf32{{.*}}@d1
// LOWERED: flow.tensor.transfer {{.*}}1x1x?x8xf32{{.*}}@d0
// LOWERED-NOT: kvpass.send

// RUN: not kvpass-opt %s --shard="devices=3 split=layers" 2>&1 | FileCheck %s --check-prefix=MANY
// MANY: error: cannot split the layers among 3 devices{{.*}}share a cache stay together
!x = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @three_layers(%x: !x, %indices: !list {kvpass.role = "indices"}) -> !torch.vtensor<[1,1,?,3],f32> {
  %int1 = torch.constant.int 1
  %none = torch.constant.none
  %head = torch.operator "kvpass.parameter"() {key = "head"} : () -> !torch.vtensor<[3,8],f32>
  %a0 = torch.operator "kvpass.attention"(%x, %x, %x, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!x, !x, !x, !list) -> !x
  %y = torch.aten.add.Tensor %x, %a0, %int1 : !x, !x, !torch.int -> !x
  %mlp = torch.aten.relu %y : !x -> !x
  %x1 = torch.aten.add.Tensor %y, %mlp, %int1 : !x, !x, !torch.int -> !x
  %normed = torch.aten.tanh %x1 : !x -> !x
  %a1 = torch.operator "kvpass.attention"(%normed, %normed, %normed, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!x, !x, !x, !list) -> !x
  %x2 = torch.aten.add.Tensor %x1, %a1, %int1 : !x, !x, !torch.int -> !x
  %a2 = torch.operator "kvpass.attention"(%x2, %normed, %normed, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, reads_layer = 1, optional_operands = ["indices"]}
      : (!x, !x, !x, !list) -> !x
  %logits = torch.aten.linear %a2, %head, %none : !x, !torch.vtensor<[3,8],f32>, !torch.none -> !torch.vtensor<[1,1,?,3],f32>
  return %logits : !torch.vtensor<[1,1,?,3],f32>
}
