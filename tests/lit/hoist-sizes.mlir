// RUN: kvpass-opt %s --split-input-file --verify-diagnostics --hoist-sizes | FileCheck %s

// CHECK: util.global private @hoisted.0 : index
// CHECK-NOT: @hoisted.1
// CHECK: util.initializer
// CHECK: %[[BYTES:.*]] = arith.muli %pages, %c64
// CHECK: %[[ALIGNED:.*]] = util.align %[[BYTES]], %c64
// CHECK: util.global.store %[[ALIGNED]], @hoisted.0
// CHECK-LABEL: @forward_one
// CHECK: %hoisted.0 = util.global.load immutable @hoisted.0
// An argument and a mutable global may differ at each call.
// CHECK: %[[START:.*]] = arith.addi %arg1, %pages
// CHECK: %[[LENGTH:.*]] = arith.muli %used, %c64
// CHECK: stream.cmd.execute with(%arg0 as %{{.*}}: !stream.resource<variable>{%hoisted.0})
// CHECK: stream.cmd.fill {{.*}}[%[[START]] for %[[LENGTH]]] {{.*}}{%hoisted.0}
util.global private @pages : index
util.global private mutable @used : index
util.func public @forward_one(%pool: !stream.resource<variable>, %given: index) {
  %c64 = arith.constant 64 : index
  %zero = arith.constant 0 : i8
  %pages = util.global.load immutable @pages : index
  %used = util.global.load @used : index
  %bytes = arith.muli %pages, %c64 : index
  %size = util.align %bytes, %c64 : index
  %start = arith.addi %given, %pages : index
  %length = arith.muli %used, %c64 : index
  %done = stream.cmd.execute with(%pool as %bound: !stream.resource<variable>{%size}) {
    stream.cmd.fill %zero, %bound[%start for %length] : i8 -> !stream.resource<variable>{%size}
  } => !stream.timepoint
  util.return
}

// -----

// Commands that hold only constants are left as they are.
// CHECK-LABEL: module
// CHECK-NEXT: @forward_one
// CHECK-NOT: hoisted
util.func public @forward_one(%pool: !stream.resource<variable>) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %zero = arith.constant 0 : i8
  %done = stream.cmd.execute with(%pool as %bound: !stream.resource<variable>{%c64}) {
    stream.cmd.fill %zero, %bound[%c0 for %c64] : i8 -> !stream.resource<variable>{%c64}
  } => !stream.timepoint
  util.return
}

// -----

// expected-error @+1 {{found no function @forward_one}}
module {}
