// RUN: kvpass-opt %s --replay-steps | FileCheck %s

// CHECK-LABEL: @forward_one
// CHECK: %[[LATE:[^ ]*]] = util.optimization_barrier %scratch
// CHECK-NEXT: stream.cmd.execute with(%[[LATE]] as {{.*}}, %weights as
// The caller's buffer is bound at each submission already.
// CHECK-NOT: util.optimization_barrier
// CHECK: stream.cmd.execute {{.*}} with(%scratch as {{.*}}, %arg0 as
util.global private @scratch : !stream.resource<transient>
util.global private @weights : !stream.resource<constant>
util.func public @forward_one(%result: !stream.resource<external>) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %scratch = util.global.load @scratch : !stream.resource<transient>
  %weights = util.global.load @weights : !stream.resource<constant>
  %first = stream.cmd.execute
      with(%scratch as %to: !stream.resource<transient>{%c64}, %weights as %from: !stream.resource<constant>{%c64}) {
    stream.cmd.copy %from[%c0], %to[%c0], %c64 : !stream.resource<constant>{%c64} -> !stream.resource<transient>{%c64}
  } => !stream.timepoint
  %second = stream.cmd.execute await(%first)
      => with(%scratch as %from: !stream.resource<transient>{%c64}, %result as %to: !stream.resource<external>{%c64}) {
    stream.cmd.copy %from[%c0], %to[%c0], %c64 : !stream.resource<transient>{%c64} -> !stream.resource<external>{%c64}
  } => !stream.timepoint
  util.return
}
