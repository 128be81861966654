// RUN: kvpass-opt %s --insert-crossings --insert-crossings -o %t
// RUN: FileCheck %s --input-file %t

// CHECK-NOT: kvpass.pipelined
// CHECK-LABEL: @decoder
// Any device can make a weight, and has the positions.
// CHECK: %[[W:.+]] = torch.operator "kvpass.parameter"
// CHECK-NEXT: %[[A:.+]] = torch.aten.relu %arg0
// CHECK-NEXT: %[[X:.+]] = torch.operator "kvpass.send"(%arg0) {kvpass.device = 1
// CHECK-NEXT: %[[SCALED:.+]] = torch.aten.mul.Tensor %[[X]], %[[W]]
// CHECK-NEXT: %[[B:.+]] = torch.aten.mul.Tensor %[[SCALED]], %arg1
// Two devices join the same pieces.
// CHECK-NEXT: %[[BOTH:.+]]:2 = torch.operator "kvpass.all_gather"(%[[A]], %[[B]]) {axis = 2 : i64, devices = [0, 2]}
// CHECK-NEXT: %[[C:.+]] = torch.aten.tanh %[[BOTH]]#1
// One send serves two uses, and comes only before the first.
// CHECK-NEXT: %[[D:.+]] = torch.aten.tanh %[[BOTH]]#0
// CHECK-NEXT: %[[SENT:.+]] = torch.operator "kvpass.send"(%[[C]]) {kvpass.device = 0
// CHECK-NEXT: %[[E:.+]] = torch.aten.mul.Tensor %[[D]], %[[SENT]]
// CHECK-NEXT: %[[F:.+]] = torch.aten.mul.Tensor %[[E]], %[[SENT]]
// Pieces of one device are no gather.
// CHECK-NEXT: torch.prim.ListConstruct %[[E]], %[[F]]
// CHECK-NEXT: torch.aten.cat

!x = !torch.vtensor<[1,?,4],f32>
!wide = !torch.vtensor<[1,?,8],f32>
!p = !torch.vtensor<[1,?,1],f32>
!w = !torch.vtensor<[4],f32>
!list = !torch.list<vtensor>
module attributes {kvpass.devices = 3} {
  func.func @decoder(%x: !x {kvpass.role = "embeddings"}, %p: !p) -> !torch.vtensor<[1,?,16],f32> {
    %last = torch.constant.int -1
    %w = torch.operator "kvpass.parameter"() {key = "w", kvpass.device = 0} : () -> !w
    %a = torch.aten.relu %x {kvpass.device = 0} : !x -> !x
    %scaled = torch.aten.mul.Tensor %x, %w {kvpass.device = 1} : !x, !w -> !x
    %b = torch.aten.mul.Tensor %scaled, %p {kvpass.device = 1} : !x, !p -> !x
    %l0 = torch.prim.ListConstruct %a, %b {kvpass.device = 0} : (!x, !x) -> !list
    %l2 = torch.prim.ListConstruct %a, %b {kvpass.device = 2} : (!x, !x) -> !list
    %j0 = torch.aten.cat %l0, %last {kvpass.device = 0} : !list, !torch.int -> !wide
    %j2 = torch.aten.cat %l2, %last {kvpass.device = 2} : !list, !torch.int -> !wide
    %c = torch.aten.tanh %j2 {kvpass.device = 2} : !wide -> !wide
    %d = torch.aten.tanh %j0 {kvpass.device = 0} : !wide -> !wide
    %e = torch.aten.mul.Tensor %d, %c {kvpass.device = 0} : !wide, !wide -> !wide
    %f = torch.aten.mul.Tensor %e, %c {kvpass.device = 0} : !wide, !wide -> !wide
    %own = torch.prim.ListConstruct %e, %f {kvpass.device = 0} : (!wide, !wide) -> !list
    %y = torch.aten.cat %own, %last {kvpass.device = 0} : !list, !torch.int -> !torch.vtensor<[1,?,16],f32>
    return {kvpass.device = 0} %y : !torch.vtensor<[1,?,16],f32>
  }
}
