// RUN: kvpass-opt %s --split-input-file --select-contexts --select-contexts | FileCheck %s

util.global private @d0 : !hal.device
util.global private @d1 : !hal.device
util.global private @chosen : !hal.device

// CHECK-LABEL: @two_cards
// CHECK: %[[ONE:.*]] = arith.constant 1 : i32
// CHECK-NEXT: util.call @cuda_contexts.select(%[[ONE]])
// CHECK-NEXT: hal.allocator.allocate
// CHECK: %[[ZERO:.*]] = arith.constant 0 : i32
// CHECK-NEXT: util.call @cuda_contexts.select(%[[ZERO]])
// CHECK-NEXT: hal.allocator.allocate
// CHECK-NOT: util.call
// CHECK: util.func private @cuda_contexts.select({{.*}}i32) attributes {vm.fallback = @keep_context}
util.func public @two_cards(%any: i64, %kind: i32, %size: index) {
  %d0 = util.global.load @d0 : !hal.device
  %d1 = util.global.load @d1 : !hal.device
  %device, %queue = hal.allocator.select from([(%d0, %any : !hal.device, i64), (%d1, %any : !hal.device, i64)])
      type(%kind) usage(%kind) : !hal.device, i64
  util.global.store %device, @chosen : !hal.device
  %own = hal.device.allocator<%d1 : !hal.device> : !hal.allocator
  %a = hal.allocator.allocate<%own : !hal.allocator> affinity(%any) type(%kind) usage(%kind) : !hal.buffer{%size}
  %chosen = util.global.load @chosen : !hal.device
  %common = hal.device.allocator<%chosen : !hal.device> : !hal.allocator
  %b = hal.allocator.allocate<%common : !hal.allocator> affinity(%any) type(%kind) usage(%kind) : !hal.buffer{%size}
  util.return
}

// -----

util.global private @d0 : !hal.device

// CHECK-LABEL: @one_card
// CHECK-NOT: cuda_contexts
util.func public @one_card(%any: i64, %kind: i32, %size: index) {
  %d0 = util.global.load @d0 : !hal.device
  %own = hal.device.allocator<%d0 : !hal.device> : !hal.allocator
  %a = hal.allocator.allocate<%own : !hal.allocator> affinity(%any) type(%kind) usage(%kind) : !hal.buffer{%size}
  util.return
}
