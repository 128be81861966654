// RUN: kvpass-opt %s --insert-transfers --insert-transfers --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @two_devices
// CHECK-NOT: kvpass.device
// CHECK: flow.tensor.transfer {{.*}}@d0
// CHECK: torch.aten.relu
// CHECK: flow.tensor.transfer {{.*}}@d1
// Device 0 finishes its own work in the first submission, and does not wait for device 1 before it.
// CHECK: torch.aten.sigmoid
// CHECK: flow.tensor.barrier {{.*}}@d0
// CHECK: torch.aten.tanh
// CHECK: flow.tensor.transfer {{.*}}@d0
// CHECK: torch.aten.mul.Tensor
// CHECK-NOT: kvpass.device
!x = !torch.vtensor<[?,4],f32>
func.func @two_devices(%x: !x) -> !x {
  %a = torch.aten.relu %x {kvpass.device = 0} : !x -> !x
  %b = torch.aten.tanh %a {kvpass.device = 1} : !x -> !x
  %c = torch.aten.sigmoid %a {kvpass.device = 0} : !x -> !x
  %d = torch.aten.mul.Tensor %b, %c {kvpass.device = 0} : !x, !x -> !x
  return {kvpass.device = 0} %d : !x
}

// -----

// CHECK-LABEL: @one_device
// CHECK-NOT: flow.tensor
!x = !torch.vtensor<[?,4],f32>
func.func @one_device(%x: !x) -> !x {
  %a = torch.aten.relu %x : !x -> !x
  return %a : !x
}

// -----

!w = !torch.vtensor<[4],f32>
func.func @too_early() -> !w {
  // expected-error @+1 {{kvpass.parameter still needs its device}}
  %w = torch.operator "kvpass.parameter"() {key = "w", kvpass.device = 0} : () -> !w
  return {kvpass.device = 0} %w : !w
}
