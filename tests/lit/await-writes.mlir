// RUN: kvpass-opt %s --await-writes --await-writes | FileCheck %s

// CHECK-LABEL: @write_table
// CHECK: %[[DONE:.+]] = stream.cmd.execute
// CHECK: %[[READY:.+]] = stream.timepoint.await %[[DONE]] => %arg0
// CHECK-NEXT: util.optimization_barrier %[[READY]]
// CHECK-NEXT: util.return
util.func public @write_table(%table: !stream.resource<variable>, %size: index) {
  %done = stream.cmd.execute with(%table as %own: !stream.resource<variable>{%size}) {
  } => !stream.timepoint
  util.return
}

// CHECK-LABEL: @forward_one
// CHECK-NOT: stream.timepoint.await
util.func public @forward_one(%table: !stream.resource<variable>, %size: index) -> !stream.timepoint {
  %done = stream.cmd.execute with(%table as %own: !stream.resource<variable>{%size}) {
  } => !stream.timepoint
  util.return %done : !stream.timepoint
}
