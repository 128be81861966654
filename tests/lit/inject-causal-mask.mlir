// RUN: kvpass-opt %s --inject-causal-mask=context=6000 --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @additive
// CHECK-SAME: %arg3: !torch.vtensor<[?],si64> {kvpass.role = "indices"}
// CHECK-NEXT: "kvpass.attention"(%arg0, %arg1, %arg2, %arg3)
// CHECK-SAME: {causal = true, checked_length = 6000 : i64, head_map = [0, 0, 1, 1], optional_operands = ["indices"], original_kv_heads = 2 : i64, scale = 5.000000e-01 : f64}
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @additive(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  %seen = torch.constant.float 0.0
  %hidden = torch.constant.float -3.0e38
  %mask = torch.aten.where.Scalar %causal, %seen, %hidden : !bits, !torch.float, !torch.float -> !floats
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !floats) -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @long_window
// CHECK: window = 5000 : i64
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @long_window(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  %window = torch.constant.int 5000
  %near = torch.aten.lt.Scalar %distance, %window : !square, !torch.int -> !bits
  %mask = torch.aten.logical_and %causal, %near : !bits, !bits -> !bits
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !bits) -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @window_beyond_the_context
// CHECK-NOT: window =
// CHECK: return
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @window_beyond_the_context(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  %window = torch.constant.int 6000
  %near = torch.aten.lt.Scalar %distance, %window : !square, !torch.int -> !bits
  %mask = torch.aten.logical_and %causal, %near : !bits, !bits -> !bits
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !bits) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @sees_the_next_token(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  %ahead = torch.constant.int -1
  %mask = torch.aten.ge.Scalar %distance, %ahead : !square, !torch.int -> !bits
  // expected-error @below {{neither causal nor a causal sliding window}}
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !bits) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @causal_with_a_late_gap(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  %gap = torch.constant.int 4500
  %open = torch.aten.ne.Scalar %distance, %gap : !square, !torch.int -> !bits
  %mask = torch.aten.logical_and %causal, %open : !bits, !bits -> !bits
  // expected-error @below {{neither causal nor a causal sliding window}}
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !bits) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @biased(%q: !q, %k: !kv, %v: !kv) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  %root = torch.aten.sqrt %distance : !square -> !floats
  %hidden = torch.constant.float -3.0e38
  %mask = torch.aten.where.ScalarOther %causal, %root, %hidden : !bits, !floats, !torch.float -> !floats
  // expected-error @below {{adds a bias that is not in proportion to the distance}}
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !floats) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!square = !torch.vtensor<[?,?],si64>
!bits = !torch.vtensor<[?,?],i1>
!floats = !torch.vtensor<[?,?],f32>
func.func @from_the_caller(%q: !q, %k: !kv, %v: !kv, %mask: !bits) -> !q {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %distance = torch.aten.sub.Tensor %queries, %keys, %int1 : !column, !list, !torch.int -> !square
  %causal = torch.aten.ge.Scalar %distance, %int0 : !square, !torch.int -> !bits
  // expected-error @below {{cannot show that the attention mask is causal}}
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %mask) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, optional_operands = ["mask"]}
      : (!q, !kv, !kv, !bits) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
func.func @bidirectional(%q: !q, %k: !kv, %v: !kv) -> !q {
  // expected-error @below {{tokens see later ones}}
  %out = torch.operator "kvpass.attention"(%q, %k, %v) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5}
      : (!q, !kv, !kv) -> !q
  return %out : !q
}

// -----

// A bias by the key's position differs from one by distance only by a constant in each row.
// CHECK-LABEL: @alibi
// CHECK: optional_operands = ["indices"]{{.*}}slopes = [5.000000e-01, 2.500000e-01]
!q = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!slopes = !torch.vtensor<[2,1,1],f32>
!bias = !torch.vtensor<[2,1,?],f32>
func.func @alibi(%q: !q, %sinks: !torch.vtensor<[2],f32>) -> !q {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %slopes = torch.vtensor.literal(dense<[[[0.5]], [[0.25]]]> : tensor<2x1x1xf32>) : !slopes
  %bias = torch.aten.mul.Tensor %slopes, %keys : !slopes, !list -> !bias
  %out = torch.operator "kvpass.attention"(%q, %q, %q, %bias) {
      head_map = [0, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["mask"]}
      : (!q, !q, !q, !bias) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
!slopes = !torch.vtensor<[2,1,1],f32>
!bias = !torch.vtensor<[2,1,?],f32>
func.func @alibi_beside_sinks(%q: !q, %sinks: !torch.vtensor<[2],f32>) -> !q {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %slopes = torch.vtensor.literal(dense<[[[0.5]], [[0.25]]]> : tensor<2x1x1xf32>) : !slopes
  %bias = torch.aten.mul.Tensor %slopes, %keys : !slopes, !list -> !bias
  // expected-error @below {{shifts the scores against the sinks}}
  %out = torch.operator "kvpass.attention"(%q, %q, %q, %bias, %sinks) {
      head_map = [0, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["mask", "sinks"]}
      : (!q, !q, !q, !bias, !torch.vtensor<[2],f32>) -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: @chunks
// CHECK: chunked = true{{.*}}window = 50 : i64
!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!bits = !torch.vtensor<[?,?],i1>
func.func @chunks(%q: !q) -> !q {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int50 = torch.constant.int 50
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %into = torch.aten.remainder.Scalar %queries, %int50 : !column, !torch.int -> !column
  %start = torch.aten.sub.Tensor %queries, %into, %int1 : !column, !column, !torch.int -> !column
  %causal = torch.aten.le.Tensor %keys, %queries : !list, !column -> !bits
  %inside = torch.aten.ge.Tensor %keys, %start : !list, !column -> !bits
  %mask = torch.aten.logical_and %causal, %inside : !bits, !bits -> !bits
  %out = torch.operator "kvpass.attention"(%q, %q, %q, %mask) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, optional_operands = ["mask"]} : (!q, !q, !q, !bits) -> !q
  return %out : !q
}

// -----

!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!bits = !torch.vtensor<[?,?],i1>
func.func @shifted_chunks(%q: !q) -> !q {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int50 = torch.constant.int 50
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %shifted = torch.aten.add.Scalar %queries, %int2, %int1 : !column, !torch.int, !torch.int -> !column
  %into = torch.aten.remainder.Scalar %shifted, %int50 : !column, !torch.int -> !column
  %start = torch.aten.sub.Tensor %queries, %into, %int1 : !column, !column, !torch.int -> !column
  %causal = torch.aten.le.Tensor %keys, %queries : !list, !column -> !bits
  %inside = torch.aten.ge.Tensor %keys, %start : !list, !column -> !bits
  %mask = torch.aten.logical_and %causal, %inside : !bits, !bits -> !bits
  // expected-error @below {{neither causal nor a causal sliding window or chunk}}
  %out = torch.operator "kvpass.attention"(%q, %q, %q, %mask) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, optional_operands = ["mask"]} : (!q, !q, !q, !bits) -> !q
  return %out : !q
}

// -----

// What was read of one op is not taken for another's.
// CHECK-LABEL: @own_windows
// CHECK: "kvpass.attention"{{.*}}window = 8
// CHECK-NOT: window
!q = !torch.vtensor<[1,1,?,8],f32>
func.func @own_windows(%q: !q) -> !q {
  %0 = torch.operator "kvpass.attention"(%q, %q, %q) {head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, window = 8}
      : (!q, !q, !q) -> !q
  %1 = torch.operator "kvpass.attention"(%0, %0, %0) {head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true}
      : (!q, !q, !q) -> !q
  return %1 : !q
}

// -----

// Ops that share a mask each keep their own window and slopes.
// CHECK-LABEL: @own_attributes
// CHECK: "kvpass.attention"{{.*}}window = 8
// CHECK: "kvpass.attention"{{.*}}slopes = [2.500000e-01]
// CHECK-NOT: window
// CHECK: "kvpass.attention"
// CHECK-NOT: {{window|slopes}}
!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
!column = !torch.vtensor<[?,1],si64>
!bits = !torch.vtensor<[?,?],i1>
func.func @own_attributes(%q: !q) -> !q {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %keys = torch.aten.arange %tokens, %none, %none, %none, %none
      : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !list
  %queries = torch.aten.unsqueeze %keys, %int1 : !list, !torch.int -> !column
  %mask = torch.aten.le.Tensor %keys, %queries : !list, !column -> !bits
  %0 = torch.operator "kvpass.attention"(%q, %q, %q, %mask) {causal = true, window = 8,
      head_map = [0], original_kv_heads = 1, scale = 0.5, optional_operands = ["mask"]} : (!q, !q, !q, !bits) -> !q
  %1 = torch.operator "kvpass.attention"(%0, %0, %0, %mask) {causal = true, slopes = [0.25],
      head_map = [0], original_kv_heads = 1, scale = 0.5, optional_operands = ["mask"]} : (!q, !q, !q, !bits) -> !q
  %2 = torch.operator "kvpass.attention"(%1, %1, %1, %mask) {causal = true,
      head_map = [0], original_kv_heads = 1, scale = 0.5, optional_operands = ["mask"]} : (!q, !q, !q, !bits) -> !q
  return %2 : !q
}
