// RUN: kvpass-opt %s --preallocate-scratch | FileCheck %s

// CHECK: util.initializer
// CHECK: stream.resource.alloc uninitialized on(#hal.device.affinity<@d1>) : !stream.resource<transient>{%c64}
// CHECK-LABEL: @forward_one
// CHECK: %scratch.0 = util.global.load @scratch.0
// CHECK: %[[DONE:[^ ]*]] = stream.cmd.execute {{.*}} await(%arg0) => with(%scratch.0
// CHECK-NOT: dealloca
// A result is the caller's to keep, and a dynamic size is not known at load.
// CHECK: stream.resource.alloca {{.*}} await(%[[DONE]]) => !stream.resource<external>
// CHECK: stream.resource.alloca {{.*}} !stream.resource<transient>{%arg1}
#d1 = #hal.device.affinity<@d1>
util.global private @d1 : !hal.device
util.func public @forward_one(%start: !stream.timepoint, %size: index) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %zero = arith.constant 0 : i8
  %temporary, %ready = stream.resource.alloca uninitialized on(#d1) await(%start)
      => !stream.resource<transient>{%c64} => !stream.timepoint
  %done = stream.cmd.execute on(#d1) await(%ready) => with(%temporary as %bound: !stream.resource<transient>{%c64}) {
    stream.cmd.fill %zero, %bound[%c0 for %c64] : i8 -> !stream.resource<transient>{%c64}
  } => !stream.timepoint
  %freed = stream.resource.dealloca on(#d1) await(%done)
      => %temporary : !stream.resource<transient>{%c64} => !stream.timepoint
  %result:2 = stream.resource.alloca uninitialized on(#d1) await(%freed)
      => !stream.resource<external>{%c64} => !stream.timepoint
  %dynamic:2 = stream.resource.alloca uninitialized on(#d1) : !stream.resource<transient>{%size} => !stream.timepoint
  util.return
}
