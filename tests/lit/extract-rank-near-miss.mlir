// RUN: not kvpass-opt %s --split-input-file --extract-rank 2>&1 | FileCheck %s

// CHECK: error: the module is for one device; run shard first
func.func @whole() {
  return
}

// -----

// CHECK: error: ranks can sum only f32 tensors of one shape
!x = !torch.vtensor<[?],si64>
module attributes {kvpass.devices = 2} {
  func.func @integers(%x: !x) -> !x {
    %o:2 = torch.operator "kvpass.all_reduce"(%x, %x) : (!x, !x) -> (!x, !x)
    return {kvpass.device = 0} %o#0 : !x
  }
}

// -----

// CHECK: error: a !torch.vtensor<[?,?],f32> cannot cross between ranks
!x = !torch.vtensor<[?,?],f32>
module attributes {kvpass.devices = 2} {
  func.func @square(%x: !x) -> !x {
    %y = torch.aten.relu %x {kvpass.device = 1} : !x -> !x
    return {kvpass.device = 0} %y : !x
  }
}
