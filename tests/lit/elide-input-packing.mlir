// RUN: kvpass-opt %s --elide-input-packing --elide-input-packing | FileCheck %s

stream.executable private @kernels {
  stream.executable.export public @pack_inputs_0
  stream.executable.export public @linear_1
}
stream.executable private @generated {
  stream.executable.export public @pack_inputs_0
}

// CHECK-LABEL: @forward_one
// CHECK: stream.cmd.execute
// CHECK-NEXT: @kernels::@linear_1
// CHECK: stream.cmd.concurrent
// CHECK-NEXT: @generated::@pack_inputs_0
// CHECK-NOT: stream.cmd.dispatch
util.func public @forward_one(%scratch: !stream.resource<transient>, %workers: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c64 = arith.constant 64 : index
  %done = stream.cmd.execute with(%scratch as %rows: !stream.resource<transient>{%c64}) {
    stream.cmd.dispatch @kernels::@pack_inputs_0[%workers, %c1] { wo %rows[%c0 for %c64] : !stream.resource<transient>{%c64} }
    stream.cmd.dispatch @kernels::@linear_1[%workers, %c1] { ro %rows[%c0 for %c64] : !stream.resource<transient>{%c64} }
    stream.cmd.concurrent {
      stream.cmd.dispatch @kernels::@pack_inputs_0[%workers, %c1] { wo %rows[%c0 for %c64] : !stream.resource<transient>{%c64} }
      stream.cmd.dispatch @generated::@pack_inputs_0[%workers, %c1] { wo %rows[%c0 for %c64] : !stream.resource<transient>{%c64} }
    }
  } => !stream.timepoint
  util.return
}

// Only the last number of the workload counts the tokens.
// CHECK-LABEL: @forward_embeddings
// CHECK: @kernels::@pack_inputs_0[%c1, %arg1]
// CHECK: @kernels::@pack_inputs_0[%c1, %c64]
util.func public @forward_embeddings(%scratch: !stream.resource<transient>, %tokens: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c64 = arith.constant 64 : index
  %done = stream.cmd.execute with(%scratch as %rows: !stream.resource<transient>{%c64}) {
    stream.cmd.dispatch @kernels::@pack_inputs_0[%c1, %tokens] { wo %rows[%c0 for %c64] : !stream.resource<transient>{%c64} }
    stream.cmd.dispatch @kernels::@pack_inputs_0[%c1, %c64] { wo %rows[%c0 for %c64] : !stream.resource<transient>{%c64} }
  } => !stream.timepoint
  util.return
}
