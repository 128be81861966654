// RUN: kvpass-opt %s --count-collectives --count-collectives | FileCheck %s

// CHECK: %[[COUNT:.+]] = arith.divui %arg3, %c4
// CHECK-NEXT: %c8 = arith.constant 8
// CHECK-NEXT: %[[WIDE:.+]] = arith.divui %arg3, %c8
// CHECK-NEXT: stream.cmd.execute
// CHECK-NEXT: stream.cmd.collective<all_reduce with sum : f32>[%[[COUNT]]]
// CHECK: stream.cmd.collective<send_recv : si64>[%[[WIDE]]]
!buffer = !stream.resource<transient>
util.func public @step(%channel: !stream.channel, %from: !buffer, %to: !buffer, %bytes: index, %peers: i32)
    -> !stream.timepoint {
  %c0 = arith.constant 0 : index
  %done = stream.cmd.execute with(%from as %a: !buffer{%bytes}, %to as %b: !buffer{%bytes}) {
    stream.cmd.collective<all_reduce with sum : f32>[%c0] channel(%channel) {
      ro %a[%c0 for %bytes] : !buffer{%bytes},
      wo %b[%c0 for %bytes] : !buffer{%bytes}
    }
    stream.cmd.collective<send_recv : si64>[%c0] channel(%channel) param(%peers : i32) {
      ro %a[%c0 for %bytes] : !buffer{%bytes},
      wo %b[%c0 for %bytes] : !buffer{%bytes}
    }
  } => !stream.timepoint
  util.return %done : !stream.timepoint
}
