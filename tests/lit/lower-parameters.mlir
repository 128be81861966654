// RUN: kvpass-opt %s --lower-parameters --lower-parameters | FileCheck %s

// One global for each device that uses the weight, however often it does.
// CHECK: util.global private @w.d1 {stream.affinity = #hal.device.promise<@d1>} = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
// CHECK-NEXT: util.global private @w.d0 {stream.affinity = #hal.device.promise<@d0>} = #flow.parameter.named<"model"::"w">
// CHECK-NEXT: func.func @weights
// CHECK-COUNT-2: util.global.load @w.d0
// CHECK: util.global.load @w.d1
!w = !torch.vtensor<[4],f32>
func.func @weights() -> (!w, !w, !w) {
  %a = torch.operator "kvpass.parameter"() {key = "w", kvpass.device = 0} : () -> !w
  %b = torch.operator "kvpass.parameter"() {key = "w", kvpass.device = 0} : () -> !w
  %c = torch.operator "kvpass.parameter"() {key = "w", kvpass.device = 1} : () -> !w
  return %a, %b, %c : !w, !w, !w
}
