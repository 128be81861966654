// RUN: kvpass-opt %s --lower-crossings --lower-crossings | FileCheck %s

// Both devices add in the same order.
// CHECK: %[[S0:.+]] = torch.aten.add.Tensor %arg0, %arg1, {{.*}}kvpass.device = 0
// CHECK: %[[S1:.+]] = torch.aten.add.Tensor %arg0, %arg1, {{.*}}kvpass.device = 1
// CHECK: torch.prim.ListConstruct %[[S0]], %[[S1]] {kvpass.device = 1
// CHECK: %[[JOINED:.+]] = torch.aten.cat {{.*}}kvpass.device = 1
// CHECK-NEXT: return {kvpass.device = 0 : i64} %[[JOINED]]
!x = !torch.vtensor<[?,4],f32>
!wide = !torch.vtensor<[?,8],f32>
func.func @crossings(%a: !x, %b: !x) -> !wide {
  %sums:2 = torch.operator "kvpass.all_reduce"(%a, %b) : (!x, !x) -> (!x, !x)
  %joined = torch.operator "kvpass.all_gather"(%sums#0, %sums#1) {axis = 1, devices = [1]} : (!x, !x) -> !wide
  %sent = torch.operator "kvpass.send"(%joined) {kvpass.device = 0} : (!wide) -> !wide
  return {kvpass.device = 0} %sent : !wide
}
