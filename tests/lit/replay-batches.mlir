// RUN: kvpass-opt %s --split-input-file --replay-batches --replay-batches | FileCheck %s

util.global private @device : !hal.device
util.global private @pages : index
util.global private mutable @used : index

util.func private @record(%bytes: index) -> !hal.command_buffer {
  %device = util.global.load immutable @device : !hal.device
  %any = arith.constant -1 : i64
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("None") categories("Dispatch")
      affinity(%any) bindings(%bytes) : !hal.command_buffer
  util.return %commands : !hal.command_buffer
}
util.func private @record_once() -> !hal.command_buffer {
  %device = util.global.load immutable @device : !hal.device
  %any = arith.constant -1 : i64
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("OneShot") categories("Dispatch")
      affinity(%any) : !hal.command_buffer
  util.return %commands : !hal.command_buffer
}
util.func private @record_state() -> !hal.command_buffer {
  %device = util.global.load immutable @device : !hal.device
  %used = util.global.load @used : index
  %any = arith.constant -1 : i64
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("None") categories("Dispatch")
      affinity(%any) bindings(%used) : !hal.command_buffer
  util.return %commands : !hal.command_buffer
}

// CHECK-LABEL: util.func public @forward_embeddings(
util.func public @forward_embeddings(%tokens: !hal.buffer_view, %rows: !hal.buffer_view, %given: index) {
  // CHECK: %[[COUNT:.+]] = hal.buffer_view.dim<%arg0
  %count = hal.buffer_view.dim<%tokens : !hal.buffer_view>[0] : index
  // CHECK: %[[ROWS:.+]] = hal.buffer_view.dim<%arg1
  %row_count = hal.buffer_view.dim<%rows : !hal.buffer_view>[0] : index
  %pages = util.global.load immutable @pages : index
  // CHECK: %[[BYTES:.+]] = arith.muli
  %bytes = arith.muli %count, %pages : index
  // CHECK-NEXT: %[[FIRST:.+]] = util.call @forward_embeddings.find_recordings(%[[COUNT]], %[[ROWS]])
  // CHECK-NEXT: util.call @forward_embeddings.replay.0(%[[FIRST]], %[[BYTES]])
  // CHECK-NEXT: util.call @forward_embeddings.replay.1(%[[FIRST]], %[[ROWS]])
  %a = util.call @record(%bytes) : (index) -> !hal.command_buffer
  %b = util.call @record(%row_count) : (index) -> !hal.command_buffer

  // These may differ between calls of the same sizes, or cannot be submitted twice.
  // CHECK-NOT: replay
  // CHECK-COUNT-4: util.call @record(
  // CHECK-NEXT: util.call @record_once
  // CHECK-NEXT: util.call @record_state
  %used = util.global.load @used : index
  %length = arith.addi %count, %used : index
  %buffer = hal.buffer_view.buffer<%rows : !hal.buffer_view> : !hal.buffer
  %loaded = hal.buffer.load<%buffer : !hal.buffer>[%count] : i32
  %value = arith.index_cast %loaded : i32 to index
  %not_in_the_key = hal.buffer_view.dim<%tokens : !hal.buffer_view>[1] : index
  %c = util.call @record(%given) : (index) -> !hal.command_buffer
  %d = util.call @record(%length) : (index) -> !hal.command_buffer
  %e = util.call @record(%value) : (index) -> !hal.command_buffer
  %f = util.call @record(%not_in_the_key) : (index) -> !hal.command_buffer
  %g = util.call @record_once() : () -> !hal.command_buffer
  %h = util.call @record_state() : () -> !hal.command_buffer
  util.return
}

// CHECK-LABEL: util.func private @forward_embeddings.find_recordings
// CHECK: arith.cmpi ne, %{{.+}}, %arg0
// CHECK: arith.cmpi ne, %{{.+}}, %arg1
// CHECK-LABEL: util.func private @forward_embeddings.replay.1
// CHECK: %[[KEPT:.+]] = util.list.get %[[LIST:.+]][%[[AT:.+]]]
// CHECK: %[[NEW:.+]] = util.call @record(%arg1)
// CHECK-NEXT: util.list.set %[[LIST]][%[[AT]]], %[[NEW]]
// CHECK: util.return %[[KEPT]]

// -----

// CHECK-LABEL: module
// CHECK-NOT: recordings
util.func public @forward_embeddings(%tokens: !hal.buffer_view) {
  %count = hal.buffer_view.dim<%tokens : !hal.buffer_view>[0] : index
  util.return
}
