// After the file itself, three near misses:
// a step that leaves a buffer behind, reads one on the host, or binds one that may change.
// RUN: cat %s > %t
// RUN: sed 's|// NEAR.MISS$|util.global.store %%out, @state : !hal.buffer|' %s >> %t
// RUN: sed 's|// NEAR.MISS$|hal.buffer.load<%%out : !hal.buffer>[%%c0] : i32|' %s >> %t
// RUN: sed 's|^  %%in = .*|%%in = util.global.load @state : !hal.buffer|' %s >> %t
// Last, one with 36 commands before a barrier.
// RUN: sed '$d; /^  hal.command_buffer.copy_buffer/{s/.*/&&&&&&/; s/.*/&&&&&&/}' %s >> %t
// RUN: kvpass-opt %t --split-input-file --record-step --record-step | FileCheck %s

util.global private @d0 : !hal.device
util.global private @commands : !hal.command_buffer
util.global private mutable @state : !hal.buffer

util.func private @record() -> !hal.command_buffer {
  %d0 = util.global.load immutable @d0 : !hal.device
  %any = arith.constant -1 : i64
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c8 = arith.constant 8 : index
  %cmd = hal.command_buffer.create device(%d0 : !hal.device) mode("None") categories("Transfer") affinity(%any)
      bindings(%c2) : !hal.command_buffer
  hal.command_buffer.copy_buffer<%cmd : !hal.command_buffer> source(%c0 : index)[%c0] target(%c1 : index)[%c0] length(%c8) flags("None")
  hal.command_buffer.execution_barrier<%cmd : !hal.command_buffer> source("Transfer") target("Transfer") flags("None")
  hal.command_buffer.execution_barrier<%cmd : !hal.command_buffer> source("Transfer") target("Transfer") flags("None")
  hal.command_buffer.finalize<%cmd : !hal.command_buffer>
  util.return %cmd : !hal.command_buffer
}
util.initializer {
  %cmd = util.call @record() : () -> !hal.command_buffer
  util.global.store %cmd, @commands : !hal.command_buffer
  util.return
}

util.func public @step(%tokens: !hal.buffer_view, %slots: !hal.buffer_view) -> !hal.buffer_view {
  %any = arith.constant -1 : i64
  %kind = arith.constant 0 : i32
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %none = util.null : !hal.fence
  %d0 = util.global.load immutable @d0 : !hal.device
  %cmd = util.global.load immutable @commands : !hal.command_buffer
  %in = hal.buffer_view.buffer<%slots : !hal.buffer_view> : !hal.buffer
  %out = hal.device.queue.alloca<%d0 : !hal.device> affinity(%any) wait(%none) signal(%none) pool(%any) type(%kind)
      usage(%kind) flags("None") : !hal.buffer{%c8}
  hal.device.queue.execute.indirect<%d0 : !hal.device> affinity(%any) wait(%none) signal(%none) commands(%cmd)
      bindings([(%in : !hal.buffer)[%c0, %c8], (%out : !hal.buffer)[%c0, %c8]]) flags("None")
  %view = hal.buffer_view.create buffer(%out : !hal.buffer)[%c0, %c8] shape([%c8]) type(%kind) encoding(%kind) : !hal.buffer_view
  // NEAR MISS
  util.return %view : !hal.buffer_view
}

// Slots become buffers, and two barriers one.
// CHECK-LABEL: util.func private @record_step.0(
// CHECK-NOT: hal.command_buffer.create
// CHECK: copy_buffer<%arg0 : !hal.command_buffer> source(%arg1 : !hal.buffer){{.*}} target(%arg2 : !hal.buffer)
// CHECK-NEXT: execution_barrier<%arg0
// CHECK-NEXT: util.return

// The second argument is 64 bytes into the graph's own buffer.
// CHECK-LABEL: util.func public @record_step(
// CHECK: %[[IN:[^ ]*]] = hal.allocator.allocate
// CHECK: %[[OUT:[^ ]*]] = hal.allocator.allocate
// CHECK: copy_buffer{{.*}} source(%arg0 : !hal.buffer){{.*}} target(%[[IN]] : !hal.buffer)
// CHECK: %[[SLOTS:[^ ]*]] = hal.buffer.subspan<%[[IN]] : !hal.buffer>[%c64,
// CHECK: %[[RESULT:[^ ]*]] = hal.buffer.subspan<%[[OUT]] : !hal.buffer>
// CHECK: util.call @record_step.0(%cmd, %[[SLOTS]], %[[RESULT]])
// CHECK: copy_buffer{{.*}} target(%arg2 : !hal.buffer)
// CHECK-LABEL: util.func public @launch_step(
// CHECK-NOT: @record_step
// CHECK: util.func public @step
// CHECK-NOT: @record_step
// CHECK: util.func public @step
// CHECK-NOT: @record_step
// CHECK: util.func public @step
// CHECK-NOT: @record_step
// CHECK: util.func public @step

// CHECK: util.func private @record_step.0(
// CHECK-COUNT-32: copy_buffer<%arg0
// CHECK-NEXT: execution_barrier
// CHECK-COUNT-4: copy_buffer<%arg0
// CHECK-NEXT: execution_barrier
// CHECK-NEXT: util.return

// -----
