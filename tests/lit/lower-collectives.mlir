// RUN: kvpass-opt %S/Inputs/exchanges.mlir --lower-collectives --lower-collectives | FileCheck %s
// RUN: not kvpass-opt %s --lower-collectives 2>&1 | FileCheck %s --check-prefix=REFUSED

// CHECK-NOT: torch.operator
// CHECK: %[[A:[0-9]+]]:2 = call @exchange_0(
// CHECK: %[[DONE:.+]] = torch_c.from_builtin_tensor %[[A]]#0
// CHECK: %[[AFTER:.+]] = torch_c.to_builtin_tensor %[[DONE]]
// CHECK: call @exchange_1(%[[AFTER]],
// CHECK-NOT: torch.operator

// The target is made of the exchange before, which IREE must therefore issue first.
// CHECK-LABEL: func.func private @exchange_1
// CHECK: %[[BEFORE:.+]] = tensor.extract_slice %arg0
// CHECK: %[[TARGET:.+]] = linalg.generic {{.*}} ins(%[[BEFORE]] :
// CHECK: %[[CHANNEL:.+]] = flow.channel.default
// CHECK: flow.collective.all_reduce sum, f32, %[[TARGET]], %arg1, %[[CHANNEL]]

// A rank with no part adds zeros.
// CHECK-LABEL: func.func private @exchange_2
// CHECK: %[[ZEROS:.+]] = flow.tensor.splat
// CHECK: flow.collective.all_reduce sum, f32, %{{.+}}, %[[ZEROS]],

// CHECK-LABEL: func.func private @exchange_3
// CHECK: flow.collective.send_recv f32, {{.*}}, %c-1, %c2 :
// CHECK-LABEL: func.func private @exchange_4
// CHECK: flow.collective.send_recv f32, {{.*}}, %c1, %c-1 :
// CHECK-LABEL: func.func private @exchange_5
// CHECK-NOT: flow.collective

// REFUSED: error: i1 cannot cross between GPU ranks
!x = !torch.vtensor<[?],f32>
!mask = !torch.vtensor<[?],i1>
func.func @masks(%x: !x) -> !mask {
  %a:2 = torch.operator "kvpass.receive_from"(%x, %x) {peer = 1} : (!x, !x) -> (!torch.vtensor<[1],si32>, !mask)
  return %a#1 : !mask
}
