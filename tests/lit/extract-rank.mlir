// RUN: kvpass-opt %s --split-input-file --extract-rank=rank=0 --extract-rank=rank=0 | FileCheck %s --check-prefix=FIRST
// RUN: kvpass-opt %s --split-input-file --extract-rank=rank=1 | FileCheck %s --check-prefix=SECOND
// RUN: not kvpass-opt %s --split-input-file --extract-rank=rank=2 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: error: a module for 2 devices has no rank 2

// Both ranks have their exchanges in one order, and each takes the one before it.
// FIRST-LABEL: @by_heads
// FIRST: %[[PART:.+]] = torch.aten.relu %arg0 :
// FIRST-NEXT: %[[SENT:.+]] = torch.operator "kvpass.send_to"(%arg0, %arg0, %arg0) {peer = 1
// FIRST-NEXT: %[[SUM:.+]]:2 = torch.operator "kvpass.sum_ranks"(%arg0, %[[SENT]], %[[PART]])
// FIRST-NEXT: %[[GOT:.+]]:2 = torch.operator "kvpass.receive_from"(%arg0, %[[SUM]]#0) {peer = 1
// FIRST-NEXT: torch.prim.ListConstruct %[[SUM]]#1, %[[GOT]]#1
// FIRST: %[[ALL:.+]] = torch.aten.cat
// FIRST-NEXT: %[[END:.+]]:2 = torch.operator "kvpass.finish"(%arg0, %[[GOT]]#0, %[[ALL]])
// FIRST-NEXT: return %[[END]]#1

// SECOND-LABEL: @by_heads
// SECOND-NEXT: %[[X:.+]]:2 = torch.operator "kvpass.receive_from"(%arg0, %arg0) {peer = 0
// SECOND-NEXT: %[[PART:.+]] = torch.aten.tanh %[[X]]#1 :
// SECOND-NEXT: %[[SUM:.+]]:2 = torch.operator "kvpass.sum_ranks"(%arg0, %[[X]]#0, %[[PART]])
// SECOND-NEXT: %[[PIECE:.+]] = torch.aten.neg %[[SUM]]#1 :
// SECOND-NEXT: %[[SENT:.+]] = torch.operator "kvpass.send_to"(%arg0, %[[SUM]]#0, %[[PIECE]]) {peer = 0
// SECOND-NEXT: "kvpass.finish"(%arg0, %[[SENT]]) :
!x = !torch.vtensor<[1,?,4],f32>
!y = !torch.vtensor<[1,?,8],f32>
module attributes {kvpass.devices = 2} {
  func.func @by_heads(%x: !x {kvpass.role = "embeddings"}) -> !y {
    %p0 = torch.aten.relu %x {kvpass.device = 0} : !x -> !x
    %p1 = torch.aten.tanh %x {kvpass.device = 1} : !x -> !x
    %o:2 = torch.operator "kvpass.all_reduce"(%p0, %p1) : (!x, !x) -> (!x, !x)
    %h = torch.aten.neg %o#1 {kvpass.device = 1} : !x -> !x
    %y = torch.operator "kvpass.all_gather"(%o#0, %h) {axis = 2, devices = [0]} : (!x, !x) -> !y
    return {kvpass.device = 0} %y : !y
  }
}

// -----

// The first stage only sends, and the last gives what the output head takes.
// FIRST-LABEL: @by_layers
// FIRST-SAME: -> !torch.vtensor<[1,?,1],f32>
// FIRST-NEXT: torch.aten.relu
// FIRST-NEXT: "kvpass.send_to"
// FIRST-NEXT: "kvpass.finish"(%arg1,
// FIRST-LABEL: func.func @output_head(%arg0: !torch.vtensor<[?,4],f32>) -> !torch.vtensor<[?,3],f32>
// FIRST-NOT: kvpass.receive_from
// FIRST: torch.aten.linear

// SECOND-LABEL: @by_layers
// SECOND-SAME: -> !torch.vtensor<[1,?,4],f32>
// SECOND: "kvpass.receive_from"
// SECOND-NEXT: torch.aten.index_select
// SECOND-NEXT: "kvpass.finish"(%arg1,
// SECOND-NOT: @output_head
!x = !torch.vtensor<[1,?,4],f32>
!y = !torch.vtensor<[1,?,3],f32>
!w = !torch.vtensor<[3,4],f32>
!rows = !torch.vtensor<[?],si64>
module attributes {kvpass.devices = 2} {
  func.func @by_layers(%x: !x {kvpass.role = "embeddings"}, %rows: !rows {kvpass.role = "rows"}) -> !y {
    %none = torch.constant.none
    %one = torch.constant.int 1
    %a = torch.aten.relu %x {kvpass.device = 0} : !x -> !x
    %b = torch.aten.index_select %a, %one, %rows {kvpass.device = 1} : !x, !torch.int, !rows -> !x
    %w = torch.operator "kvpass.parameter"() {key = "head", kvpass.device = 0} : () -> !w
    %y = torch.aten.linear %b, %w, %none {kvpass.device = 0} : !x, !w, !torch.none -> !y
    return {kvpass.device = 0} %y : !y
  }
}

// -----

// A head that needs the first stage's values too stays in the decoder. What returns has a row for each wanted.
// FIRST-LABEL: @skips
// FIRST: "kvpass.send_to"(%arg0,
// FIRST: "kvpass.receive_from"(%arg1,
// FIRST-NOT: @output_head

// SECOND-LABEL: @skips
// SECOND: "kvpass.send_to"(%arg1,
!x = !torch.vtensor<[1,?,4],f32>
!rows = !torch.vtensor<[?],si64>
module attributes {kvpass.devices = 2} {
  func.func @skips(%x: !x {kvpass.role = "embeddings"}, %rows: !rows {kvpass.role = "rows"}) -> !x {
    %one = torch.constant.int 1
    %a = torch.aten.index_select %x, %one, %rows {kvpass.device = 0} : !x, !torch.int, !rows -> !x
    %b = torch.aten.index_select %x, %one, %rows {kvpass.device = 1} : !x, !torch.int, !rows -> !x
    %y = torch.aten.mul.Tensor %a, %b {kvpass.device = 0} : !x, !x -> !x
    return {kvpass.device = 0} %y : !x
  }
}
