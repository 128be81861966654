// RUN: kvpass-opt %s --read-in-place --read-in-place | FileCheck %s

#d0 = #hal.device.promise<@d0>
#d1 = #hal.device.promise<@d1>
#d2 = #hal.device.promise<@d2>
!rows = tensor<?x4xf32>

flow.executable private @code {
  flow.executable.export public @run
}

// The second result's size is the second of the dispatch's, and a reader's own sizes follow its arguments.
// CHECK-LABEL: @shared
// CHECK-NEXT: %[[P:.+]]:2 = flow.dispatch
// CHECK-NEXT: %[[READY:.+]] = flow.tensor.barrier %[[P]]#1 : tensor<?x4xf32>{%arg1} on #hal.device.promise<@d0>
// CHECK-NEXT: flow.dispatch @code::@run(%[[READY]]) {stream.affinity = #hal.device.promise<@d1>} : (tensor<?x4xf32>{%arg1})
// CHECK-NEXT: flow.dispatch @code::@run(%arg2, %[[READY]], %arg0) {stream.affinity = #hal.device.promise<@d2>}
// CHECK-SAME: (index, tensor<?x4xf32>{%arg1}, tensor<?x4xf32>{%arg2})
// CHECK-NEXT: flow.dispatch @code::@run(%[[READY]]) : (tensor<?x4xf32>{%arg1})
// CHECK-NEXT: util.return
util.func public @shared(%x: !rows, %n: index, %m: index) -> (tensor<f32>, tensor<f32>, tensor<f32>) {
  %p:2 = flow.dispatch @code::@run() {stream.affinity = #d0} : () -> (!rows{%m}, !rows{%n})
  %p1 = flow.tensor.transfer %p#1 : !rows{%n} to #d1
  %p2 = flow.tensor.transfer %p#1 : !rows{%n} to #d2
  %a = flow.dispatch @code::@run(%p1) : (!rows{%n}) -> tensor<f32>
  %flat = flow.tensor.reshape %p2 : !rows{%n} -> tensor<4xf32>
  %b = flow.dispatch @code::@run(%m, %flat, %x) : (index, tensor<4xf32>, !rows{%m}) -> tensor<f32>
  %c = flow.dispatch @code::@run(%p#1) : (!rows{%n}) -> tensor<f32>
  util.return %a, %b, %c : tensor<f32>, tensor<f32>, tensor<f32>
}

// Generated code is where its operands are.
// CHECK-LABEL: @generated
// CHECK: flow.tensor.barrier {{.*}} on #hal.device.promise<@d2>
// CHECK-NOT: flow.tensor.transfer
util.func public @generated() -> tensor<f32> {
  %x = flow.dispatch @code::@run() {stream.affinity = #d2} : () -> tensor<f32>
  %p = flow.dispatch @code::@run(%x) : (tensor<f32>) -> tensor<f32>
  %p1 = flow.tensor.transfer %p : tensor<f32> to #d1
  %a = flow.dispatch @code::@run(%p1) : (tensor<f32>) -> tensor<f32>
  util.return %a : tensor<f32>
}

// CHECK-LABEL: @written_by_a_reader
// CHECK-COUNT-2: flow.tensor.transfer
util.func public @written_by_a_reader() -> (tensor<f32>, tensor<1xf32>) {
  %p = flow.dispatch @code::@run() {stream.affinity = #d0} : () -> tensor<f32>
  %p1 = flow.tensor.transfer %p : tensor<f32> to #d1
  %p2 = flow.tensor.transfer %p : tensor<f32> to #d2
  %a = flow.dispatch @code::@run(%p1) : (tensor<f32>) -> tensor<f32>
  %flat = flow.tensor.reshape %p2 : tensor<f32> -> tensor<1xf32>
  %b = flow.dispatch @code::@run(%flat) : (tensor<1xf32>) -> %flat
  util.return %a, %b : tensor<f32>, tensor<1xf32>
}

// CHECK-LABEL: @written_by_its_owner
// CHECK: flow.tensor.transfer
util.func public @written_by_its_owner() -> (tensor<f32>, tensor<f32>) {
  %p = flow.dispatch @code::@run() {stream.affinity = #d0} : () -> tensor<f32>
  %p1 = flow.tensor.transfer %p : tensor<f32> to #d1
  %a = flow.dispatch @code::@run(%p1) : (tensor<f32>) -> tensor<f32>
  %b = flow.dispatch @code::@run(%p) : (tensor<f32>) -> %p
  util.return %a, %b : tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @returned
// CHECK: flow.tensor.transfer
util.func public @returned() -> tensor<f32> {
  %p = flow.dispatch @code::@run() {stream.affinity = #d0} : () -> tensor<f32>
  %p1 = flow.tensor.transfer %p : tensor<f32> to #d1
  util.return %p1 : tensor<f32>
}

// CHECK-LABEL: @on_no_known_device
// CHECK: flow.tensor.transfer
util.func public @on_no_known_device(%x: tensor<f32>) -> tensor<f32> {
  %p = flow.dispatch @code::@run(%x) : (tensor<f32>) -> tensor<f32>
  %p1 = flow.tensor.transfer %p : tensor<f32> to #d1
  %a = flow.dispatch @code::@run(%p1) : (tensor<f32>) -> tensor<f32>
  util.return %a : tensor<f32>
}
