// RUN: kvpass-opt %s --inject-causal-mask=context=50 --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @every_key_is_kept
// CHECK-NOT: torch.aten.topk
// CHECK: "kvpass.attention"{{.*}}optional_operands = ["indices"]
!q = !torch.vtensor<[1,1,?,8],f32>
!turned = !torch.vtensor<[1,1,8,?],f32>
!square = !torch.vtensor<[1,1,?,?],f32>
!ids = !torch.vtensor<[1,1,?,?],si64>
func.func @every_key_is_kept(%q: !q) -> !q {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %lowest = torch.constant.float 0xFFF0000000000000
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %budget = torch.constant.int 50
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %weight = torch.operator "kvpass.parameter"() {key = "indexer"} : () -> !torch.vtensor<[8,8],f32>
  %keys = torch.aten.linear %q, %weight, %none : !q, !torch.vtensor<[8,8],f32>, !torch.none -> !q
  %turned = torch.aten.transpose.int %keys, %int2, %int3 : !q, !torch.int, !torch.int -> !turned
  %scores = torch.aten.matmul %q, %turned : !q, !turned -> !square
  %kept = torch.prim.min.int %budget, %tokens : !torch.int, !torch.int -> !torch.int
  %top:2 = torch.aten.topk %scores, %kept, %int3, %true, %true : !square, !torch.int, !torch.int, !torch.bool, !torch.bool -> !square, !ids
  %shape = torch.prim.ListConstruct %int1, %int1, %tokens, %tokens : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %hidden = torch.aten.full %shape, %lowest, %none, %none, %none, %none
      : !torch.list<int>, !torch.float, !torch.none, !torch.none, !torch.none, !torch.none -> !square
  %mask = torch.aten.scatter.value %hidden, %int3, %top#1, %int0 : !square, !torch.int, !ids, !torch.int -> !square
  %out = torch.operator "kvpass.attention"(%q, %q, %q, %mask) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["mask"]} : (!q, !q, !q, !square) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,1,?,8],f32>
!turned = !torch.vtensor<[1,1,8,?],f32>
!square = !torch.vtensor<[1,1,?,?],f32>
!ids = !torch.vtensor<[1,1,?,?],si64>
func.func @some_keys_are_dropped(%q: !q) -> !q {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %lowest = torch.constant.float 0xFFF0000000000000
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %budget = torch.constant.int 49
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %weight = torch.operator "kvpass.parameter"() {key = "indexer"} : () -> !torch.vtensor<[8,8],f32>
  %keys = torch.aten.linear %q, %weight, %none : !q, !torch.vtensor<[8,8],f32>, !torch.none -> !q
  %turned = torch.aten.transpose.int %keys, %int2, %int3 : !q, !torch.int, !torch.int -> !turned
  %scores = torch.aten.matmul %q, %turned : !q, !turned -> !square
  %kept = torch.prim.min.int %budget, %tokens : !torch.int, !torch.int -> !torch.int
  // expected-error @below {{attention to only the best 49 keys; use --context 49 or less}}
  %top:2 = torch.aten.topk %scores, %kept, %int3, %true, %true : !square, !torch.int, !torch.int, !torch.bool, !torch.bool -> !square, !ids
  %shape = torch.prim.ListConstruct %int1, %int1, %tokens, %tokens : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %hidden = torch.aten.full %shape, %lowest, %none, %none, %none, %none
      : !torch.list<int>, !torch.float, !torch.none, !torch.none, !torch.none, !torch.none -> !square
  %mask = torch.aten.scatter.value %hidden, %int3, %top#1, %int0 : !square, !torch.int, !ids, !torch.int -> !square
  %out = torch.operator "kvpass.attention"(%q, %q, %q, %mask) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["mask"]} : (!q, !q, !q, !square) -> !q
  return %out : !q
}
