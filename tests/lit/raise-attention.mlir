// RUN: kvpass-opt %s --raise-attention --split-input-file --verify-diagnostics 2>%t | FileCheck %s
// RUN: FileCheck %s --check-prefix=LOG --input-file %t

// CHECK-LABEL: @expanded_heads
// CHECK-NEXT: "kvpass.attention"(%arg0, %arg1, %arg2) {causal = true, head_map = [0, 0, 1, 1], original_kv_heads = 2 : i64, scale = 0.35355
// CHECK-NEXT: return
// LOG: 1 attention blocks of 4 query / 2 KV heads
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!wide = !torch.vtensor<[1,2,2,?,8],f32>
func.func @expanded_heads(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %int8 = torch.constant.int 8
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %wide = torch.prim.ListConstruct %int1, %int2, %int2, %tokens, %int8 : (!torch.int, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %heads = torch.prim.ListConstruct %int1, %int4, %tokens, %int8 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %k1 = torch.aten.unsqueeze %k, %int2 : !kv, !torch.int -> !torch.vtensor<[1,2,1,?,8],f32>
  %k2 = torch.aten.expand %k1, %wide, %false : !torch.vtensor<[1,2,1,?,8],f32>, !torch.list<int>, !torch.bool -> !wide
  %k3 = torch.aten.reshape %k2, %heads : !wide, !torch.list<int> -> !q
  %v1 = torch.aten.unsqueeze %v, %int2 : !kv, !torch.int -> !torch.vtensor<[1,2,1,?,8],f32>
  %v2 = torch.aten.expand %v1, %wide, %false : !torch.vtensor<[1,2,1,?,8],f32>, !torch.list<int>, !torch.bool -> !wide
  %v3 = torch.aten.reshape %v2, %heads : !wide, !torch.list<int> -> !q
  %dropout = torch.constant.float 0.0
  %out = torch.aten.scaled_dot_product_attention %q, %k3, %v3, %none, %dropout, %true, %none, %false
      : !q, !q, !q, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
  return %out : !q
}

// -----

// Heads tiled as 0, 1, 0, 1 are no groups of consecutive heads, so they stay expanded.
// CHECK-LABEL: @tiled_heads
// CHECK: torch.aten.expand
// CHECK: head_map = [0, 1, 2, 3], original_kv_heads = 4
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!wide = !torch.vtensor<[1,2,2,?,8],f32>
func.func @tiled_heads(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %int8 = torch.constant.int 8
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %wide = torch.prim.ListConstruct %int1, %int2, %int2, %tokens, %int8 : (!torch.int, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %heads = torch.prim.ListConstruct %int1, %int4, %tokens, %int8 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %k1 = torch.aten.unsqueeze %k, %int1 : !kv, !torch.int -> !torch.vtensor<[1,1,2,?,8],f32>
  %k2 = torch.aten.expand %k1, %wide, %false : !torch.vtensor<[1,1,2,?,8],f32>, !torch.list<int>, !torch.bool -> !wide
  %k3 = torch.aten.reshape %k2, %heads : !wide, !torch.list<int> -> !q
  %v1 = torch.aten.unsqueeze %v, %int1 : !kv, !torch.int -> !torch.vtensor<[1,1,2,?,8],f32>
  %v2 = torch.aten.expand %v1, %wide, %false : !torch.vtensor<[1,1,2,?,8],f32>, !torch.list<int>, !torch.bool -> !wide
  %v3 = torch.aten.reshape %v2, %heads : !wide, !torch.list<int> -> !q
  %dropout = torch.constant.float 0.0
  %out = torch.aten.scaled_dot_product_attention %q, %k3, %v3, %none, %dropout, %true, %none, %false
      : !q, !q, !q, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @grouped_sdpa_with_a_mask
// CHECK-NEXT: "kvpass.attention"(%arg0, %arg1, %arg2, %arg3) {head_map = [0, 0, 1, 1], optional_operands = ["mask"]
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!mask = !torch.vtensor<[?,?],i1>
func.func @grouped_sdpa_with_a_mask(%q: !q, %k: !kv, %v: !kv, %mask: !mask) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %dropout = torch.constant.float 0.0
  %out = torch.aten.scaled_dot_product_attention %q, %k, %v, %mask, %dropout, %false, %none, %true
      : !q, !kv, !kv, !mask, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @scaled_capped_and_masked
// CHECK-NEXT: "kvpass.attention"(%arg0, %arg1, %arg2, %arg3)
// CHECK-SAME: scale = 2.500000e-01 : f64, soft_cap = 3.200000e+01 : f64
!q = !torch.vtensor<[1,4,?,8],f32>
!scores = !torch.vtensor<[1,4,?,?],f32>
!mask = !torch.vtensor<[1,1,?,?],f32>
!bits = !torch.vtensor<[1,1,?,?],i1>
func.func @scaled_capped_and_masked(%q: !q, %k: !q, %v: !q, %mask: !mask) -> !q {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %kt = torch.aten.transpose.int %k, %int2, %int3 : !q, !torch.int, !torch.int -> !torch.vtensor<[1,4,8,?],f32>
  %0 = torch.aten.matmul %q, %kt : !q, !torch.vtensor<[1,4,8,?],f32> -> !scores
  %scale = torch.constant.float 0.25
  %cap = torch.constant.float 32.0
  %1 = torch.aten.mul.Scalar %0, %scale : !scores, !torch.float -> !scores
  %2 = torch.aten.div.Scalar %1, %cap : !scores, !torch.float -> !scores
  %3 = torch.aten.tanh %2 : !scores -> !scores
  %4 = torch.aten.mul.Scalar %3, %cap : !scores, !torch.float -> !scores
  %scores = torch.aten.add.Tensor %mask, %4, %int1 : !mask, !scores, !torch.int -> !scores
  %weights = torch.aten.softmax.int %scores, %int-1, %none : !scores, !torch.int, !torch.none -> !scores
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @filled
// CHECK-DAG: %[[HIDDEN:[^ ]*]] = torch.constant.float 0xFFF0000000000000
// CHECK-DAG: %[[SEEN:[^ ]*]] = torch.constant.float 0.0
// CHECK: %[[MASK:[^ ]*]] = torch.aten.where.Scalar %arg3, %[[HIDDEN]], %[[SEEN]]
// CHECK: "kvpass.attention"(%arg0, %arg1, %arg2, %[[MASK]])
!q = !torch.vtensor<[1,4,?,8],f32>
!scores = !torch.vtensor<[1,4,?,?],f32>
!mask = !torch.vtensor<[1,1,?,?],f32>
!bits = !torch.vtensor<[1,1,?,?],i1>
func.func @filled(%q: !q, %k: !q, %v: !q, %hidden: !bits) -> !q {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %kt = torch.aten.transpose.int %k, %int2, %int3 : !q, !torch.int, !torch.int -> !torch.vtensor<[1,4,8,?],f32>
  %0 = torch.aten.matmul %q, %kt : !q, !torch.vtensor<[1,4,8,?],f32> -> !scores
  %fill = torch.constant.float -1.0e9
  %scores = torch.aten.masked_fill.Scalar %0, %hidden, %fill : !scores, !bits, !torch.float -> !scores
  %weights = torch.aten.softmax.int %scores, %int-1, %none : !scores, !torch.int, !torch.none -> !scores
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}

// -----

// LOG: is not attention: masked scores get a value that still has weight
!q = !torch.vtensor<[1,4,?,8],f32>
!scores = !torch.vtensor<[1,4,?,?],f32>
!mask = !torch.vtensor<[1,1,?,?],f32>
!bits = !torch.vtensor<[1,1,?,?],i1>
module {
func.func @filled_too_high(%q: !q, %k: !q, %v: !q, %hidden: !bits) -> !q {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %kt = torch.aten.transpose.int %k, %int2, %int3 : !q, !torch.int, !torch.int -> !torch.vtensor<[1,4,8,?],f32>
  %0 = torch.aten.matmul %q, %kt : !q, !torch.vtensor<[1,4,8,?],f32> -> !scores
  %fill = torch.constant.float -3.0
  %scores = torch.aten.masked_fill.Scalar %0, %hidden, %fill : !scores, !bits, !torch.float -> !scores
  %weights = torch.aten.softmax.int %scores, %int-1, %none : !scores, !torch.int, !torch.none -> !scores
  // expected-error @below {{found no attention}}
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}
}

// -----

// LOG: is not attention: it is not along the keys
!q = !torch.vtensor<[1,4,?,8],f32>
!scores = !torch.vtensor<[1,4,?,?],f32>
!mask = !torch.vtensor<[1,1,?,?],f32>
!bits = !torch.vtensor<[1,1,?,?],i1>
module {
func.func @softmax_along_queries(%q: !q, %k: !q, %v: !q, %hidden: !bits) -> !q {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %kt = torch.aten.transpose.int %k, %int2, %int3 : !q, !torch.int, !torch.int -> !torch.vtensor<[1,4,8,?],f32>
  %0 = torch.aten.matmul %q, %kt : !q, !torch.vtensor<[1,4,8,?],f32> -> !scores
  %fill = torch.constant.float -1.0e9
  %scores = torch.aten.masked_fill.Scalar %0, %hidden, %fill : !scores, !bits, !torch.float -> !scores
  %weights = torch.aten.softmax.int %scores, %int2, %none : !scores, !torch.int, !torch.none -> !scores
  // expected-error @below {{found no attention}}
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}
}

// -----

// LOG: is not attention: its scores pass through aten.relu
!q = !torch.vtensor<[1,4,?,8],f32>
!scores = !torch.vtensor<[1,4,?,?],f32>
!mask = !torch.vtensor<[1,1,?,?],f32>
!bits = !torch.vtensor<[1,1,?,?],i1>
module {
func.func @other_op_on_the_scores(%q: !q, %k: !q, %v: !q) -> !q {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %kt = torch.aten.transpose.int %k, %int2, %int3 : !q, !torch.int, !torch.int -> !torch.vtensor<[1,4,8,?],f32>
  %0 = torch.aten.matmul %q, %kt : !q, !torch.vtensor<[1,4,8,?],f32> -> !scores
  %scores = torch.aten.relu %0 : !scores -> !scores
  %weights = torch.aten.softmax.int %scores, %int-1, %none : !scores, !torch.int, !torch.none -> !scores
  // expected-error @below {{found no attention}}
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
func.func @dropout(%q: !q, %k: !q) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  // expected-error @+2 {{attention has dropout}}
  %dropout = torch.constant.float 0.5
  %out = torch.aten.scaled_dot_product_attention %q, %k, %k, %none, %dropout, %true, %none, %false
      : !q, !q, !q, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,4,16,8],f32>
func.func @fixed_length(%q: !q) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  // expected-error @+2 {{the token count alone is dynamic}}
  %dropout = torch.constant.float 0.0
  %out = torch.aten.scaled_dot_product_attention %q, %q, %q, %none, %dropout, %true, %none, %false
      : !q, !q, !q, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @sinks
// CHECK: "kvpass.attention"{{.*}}optional_operands = ["sinks"]
!q = !torch.vtensor<[1,2,?,8],f32>
!k = !torch.vtensor<[1,2,8,?],f32>
!scores = !torch.vtensor<[1,2,?,?],f32>
!column = !torch.vtensor<[1,2,?,1],f32>
func.func @sinks(%q: !q, %k: !k, %v: !q) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %sinks = torch.operator "kvpass.parameter"() {key = "sinks"} : () -> !torch.vtensor<[2,1,1],f32>
  %shape = torch.prim.ListConstruct %int1, %int2, %tokens, %int1 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %column = torch.aten.expand %sinks, %shape, %false : !torch.vtensor<[2,1,1],f32>, !torch.list<int>, !torch.bool -> !column
  %scores = torch.aten.matmul %q, %k : !q, !k -> !scores
  %both = torch.prim.ListConstruct %scores, %column : (!scores, !column) -> !torch.list<vtensor>
  %joined = torch.aten.cat %both, %int-1 : !torch.list<vtensor>, !torch.int -> !scores
  %softmax = torch.aten.softmax.int %joined, %int-1, %none : !scores, !torch.int, !torch.none -> !scores
  %weights = torch.aten.slice.Tensor %softmax, %int-1, %int0, %int-1, %int1 : !scores, !torch.int, !torch.int, !torch.int, !torch.int -> !scores
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}

// -----

// LOG: only a part of it is used
!q = !torch.vtensor<[1,2,?,8],f32>
!k = !torch.vtensor<[1,2,8,?],f32>
!scores = !torch.vtensor<[1,2,?,?],f32>
!column = !torch.vtensor<[1,2,?,1],f32>
module {
func.func @the_first_key_is_dropped_and_not_the_sink(%q: !q, %k: !k, %v: !q) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %sinks = torch.operator "kvpass.parameter"() {key = "sinks"} : () -> !torch.vtensor<[2,1,1],f32>
  %shape = torch.prim.ListConstruct %int1, %int2, %tokens, %int1 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %column = torch.aten.expand %sinks, %shape, %false : !torch.vtensor<[2,1,1],f32>, !torch.list<int>, !torch.bool -> !column
  %scores = torch.aten.matmul %q, %k : !q, !k -> !scores
  %both = torch.prim.ListConstruct %scores, %column : (!scores, !column) -> !torch.list<vtensor>
  %joined = torch.aten.cat %both, %int-1 : !torch.list<vtensor>, !torch.int -> !scores
  %softmax = torch.aten.softmax.int %joined, %int-1, %none : !scores, !torch.int, !torch.none -> !scores
  %weights = torch.aten.slice.Tensor %softmax, %int-1, %int1, %none, %int1 : !scores, !torch.int, !torch.int, !torch.none, !torch.int -> !scores
  // expected-error @below {{found no attention}}
  %out = torch.aten.matmul %weights, %v : !scores, !q -> !q
  return %out : !q
}
}

// -----

// A gate of sigmoid(logsumexp(scores) - sinks) is a sink. One of other scores is not.
// CHECK-LABEL: @gated_by_sinks
// CHECK: "kvpass.attention"{{.*}}optional_operands = ["sinks"]
// CHECK: torch.aten.logsumexp
// CHECK: "kvpass.attention"
// CHECK-NOT: optional_operands
// CHECK: torch.aten.mul.Tensor
!q = !torch.vtensor<[1,2,?,8],f32>
!turned = !torch.vtensor<[1,2,8,?],f32>
!scores = !torch.vtensor<[1,2,?,?],f32>
!totals = !torch.vtensor<[1,2,?],f32>
!column = !torch.vtensor<[1,2,?,1],f32>
!sinks = !torch.vtensor<[1,2,1],f32>
func.func @gated_by_sinks(%q: !q, %k: !turned, %v: !q, %other: !scores) -> (!q, !q) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int1 = torch.constant.int 1
  %int3 = torch.constant.int 3
  %keys = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %sinks = torch.operator "kvpass.parameter"() {key = "sinks"} : () -> !sinks
  %scores = torch.aten.matmul %q, %k : !q, !turned -> !scores
  %weights = torch.aten.softmax.int %scores, %int3, %none : !scores, !torch.int, !torch.none -> !scores
  %0 = torch.aten.logsumexp %scores, %keys, %false : !scores, !torch.list<int>, !torch.bool -> !totals
  %1 = torch.aten.sub.Tensor %0, %sinks, %int1 : !totals, !sinks, !torch.int -> !totals
  %2 = torch.aten.sigmoid %1 : !totals -> !totals
  %3 = torch.aten.matmul %weights, %v : !scores, !q -> !q
  %4 = torch.aten.unsqueeze %2, %int3 : !totals, !torch.int -> !column
  %gated = torch.aten.mul.Tensor %3, %4 : !q, !column -> !q
  %5 = torch.aten.logsumexp %other, %keys, %false : !scores, !torch.list<int>, !torch.bool -> !totals
  %6 = torch.aten.sub.Tensor %5, %sinks, %int1 : !totals, !sinks, !torch.int -> !totals
  %7 = torch.aten.sigmoid %6 : !totals -> !totals
  %8 = torch.aten.matmul %weights, %v : !scores, !q -> !q
  %9 = torch.aten.unsqueeze %7, %int3 : !totals, !torch.int -> !column
  %near_miss = torch.aten.mul.Tensor %8, %9 : !q, !column -> !q
  return %gated, %near_miss : !q, !q
}
