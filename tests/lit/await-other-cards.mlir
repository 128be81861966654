// RUN: kvpass-opt %s --await-other-cards --await-other-cards | FileCheck %s

util.global private @d0 : !hal.device
util.global private @d1 : !hal.device

// CHECK-LABEL: @crossing
// CHECK-NOT: hal.fence.await
// CHECK: queue.execute<%d1
// CHECK-NOT: hal.fence.await
// CHECK: queue.execute<%d1
// CHECK: %[[BOTH:.*]] = hal.fence.join
// CHECK: %[[STATUS:.*]] = hal.fence.await until([%[[BOTH]]])
// CHECK-NEXT: util.status.check_ok %[[STATUS]]
// CHECK-NEXT: queue.execute<%d0
// CHECK: hal.fence.await until([%arg2])
// CHECK-NOT: hal.fence.await
util.func public @crossing(%any: i64, %commands: !hal.command_buffer, %unknown: !hal.fence) {
  %d0 = util.global.load @d0 : !hal.device
  %d1 = util.global.load @d1 : !hal.device
  %none = util.null : !hal.fence
  %first = hal.fence.create device(%d1 : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%d1 : !hal.device> affinity(%any) wait(%none) signal(%first) commands(%commands) flags("None")
  %second = hal.fence.create device(%d1 : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%d1 : !hal.device> affinity(%any) wait(%first) signal(%second) commands(%commands) flags("None")
  %both = hal.fence.join at([%none, %second]) flags("None") -> !hal.fence
  hal.device.queue.execute<%d0 : !hal.device> affinity(%any) wait(%both) signal(%none) commands(%commands) flags("None")
  hal.device.queue.execute<%d0 : !hal.device> affinity(%any) wait(%unknown) signal(%none) commands(%commands) flags("None")
  util.return
}
