// RUN: kvpass-opt %s --place-transfers --place-transfers | FileCheck %s
// RUN: sed 's|// ON.THE.SENDER$|stream.cmd.fill %%zero, %%to[%%c0 for %%size] : i32 -> !buffer{%%size}|' %s | not kvpass-opt - --place-transfers 2>&1 | FileCheck %s --check-prefix=BOTH
// BOTH: kernels on two cards would share a buffer

!buffer = !stream.resource<transient>
#either = #hal.device.optimal<[#hal.device.affinity<@d0>, #hal.device.affinity<@d1>]>
util.global private @d0 : !hal.device
util.global private @d1 : !hal.device

// CHECK-LABEL: @send
// CHECK: %[[ON_0:[^,]*]], %{{.*}} = stream.resource.alloca uninitialized on(#hal.device.affinity<@d0>)
// CHECK: %[[ON_1:[^,]*]], %{{.*}} = stream.resource.alloca uninitialized on(#hal.device.affinity<@d1>)
// CHECK: %[[MADE:[^ ]*]] = stream.timepoint.join
// CHECK: execute on(#hal.device.affinity<@d0>) await(%[[MADE]]) {{.*}} %[[ON_1]] as
// CHECK: stream.timepoint.await {{.*}} => %[[ON_1]] :
// CHECK: execute on(#hal.device.affinity<@d1>) await({{.*}}(%[[ON_0]] as
// CHECK: execute on(#hal.device.affinity<@d0>) await({{.*}}(%[[ON_0]] as
// CHECK: dealloca on(#hal.device.affinity<@d0>) {{.*}} %[[ON_0]] :
// CHECK: dealloca on(#hal.device.affinity<@d1>) {{.*}} %[[ON_1]] :
util.func public @send(%source: !buffer, %size: index, %zero: i32) {
  %c0 = arith.constant 0 : index
  %buffer, %made = stream.resource.alloca uninitialized on(#either) : !buffer{%size} => !stream.timepoint
  %sent = stream.cmd.execute on(#hal.device.affinity<@d0>) await(%made)
      => with(%source as %from: !buffer{%size}, %buffer as %to: !buffer{%size}) {
    stream.cmd.copy %from[%c0], %to[%c0], %size : !buffer{%size} -> !buffer{%size}
    stream.cmd.flush to(#hal.device.affinity<@d1>) %to[%c0 for %size] : !buffer{%size}
    // ON THE SENDER
  } => !stream.timepoint
  %arrived = stream.timepoint.await %sent => %buffer : !buffer{%size}
  %used = stream.cmd.execute on(#hal.device.affinity<@d1>) with(%arrived as %own: !buffer{%size}) {
    stream.cmd.fill %zero, %own[%c0 for %size] : i32 -> !buffer{%size}
  } => !stream.timepoint
  %returned = stream.cmd.execute on(#hal.device.affinity<@d1>) await(%used) => with(%buffer as %back: !buffer{%size}) {
    stream.cmd.flush to(#hal.device.affinity<@d0>) %back[%c0 for %size] : !buffer{%size}
  } => !stream.timepoint
  %used_again = stream.cmd.execute on(#hal.device.affinity<@d0>) await(%returned) => with(%buffer as %again: !buffer{%size}) {
    stream.cmd.fill %zero, %again[%c0 for %size] : i32 -> !buffer{%size}
  } => !stream.timepoint
  %freed = stream.resource.dealloca on(#either) await(%used_again) => %buffer : !buffer{%size} => !stream.timepoint
  util.return
}
