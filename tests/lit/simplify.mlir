// RUN: kvpass-opt %s --simplify --split-input-file | FileCheck %s

// CHECK-LABEL: @one_spelling
// CHECK-NOT: torch.aten.contiguous
// CHECK: %[[SWAPPED:[^ ]*]] = torch.aten.permute %arg0
// CHECK: torch.constant.int -1
// CHECK: %[[ROW:[^ ]*]] = torch.aten.view %[[SWAPPED]]
// CHECK-NEXT: return %[[ROW]]
!q = !torch.vtensor<[1,4,?,8],f32>
!swapped = !torch.vtensor<[1,?,4,8],f32>
!row = !torch.vtensor<[1,?,32],f32>
func.func @one_spelling(%q: !q) -> !row {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int32 = torch.constant.int 32
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %0 = torch.aten.contiguous %q, %int0 : !q, !torch.int -> !q
  %1 = torch.aten.transpose.int %0, %int1, %int2 : !q, !torch.int, !torch.int -> !swapped
  %shape = torch.prim.ListConstruct %int1, %tokens, %int32 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %2 = torch.aten.reshape %1, %shape : !swapped, !torch.list<int> -> !row
  return %2 : !row
}

// -----

// These have their operand's type, but are no copies.
// CHECK-LABEL: @near_misses
// CHECK: torch.aten.slice.Tensor
// CHECK: torch.aten.dropout
!q = !torch.vtensor<[1,4,?,8],f32>
func.func @near_misses(%q: !q) -> !q {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %half = torch.constant.float 0.5
  %0 = torch.aten.slice.Tensor %q, %int2, %int1, %none, %int1 : !q, !torch.int, !torch.int, !torch.none, !torch.int -> !q
  %1 = torch.aten.dropout %0, %half, %true : !q, !torch.float, !torch.bool -> !q
  return %1 : !q
}

// -----

// CHECK-LABEL: @router
// CHECK-NOT: torch.aten.{{topk|gather|scatter|sort}}
// CHECK: torch.aten.amax {{.*}} -> !torch.vtensor<[?,2],f32>
// CHECK-NOT: torch.aten.{{topk|gather|scatter|sort}}
// CHECK: torch.aten.masked_fill.Scalar
// Along the tokens, it is no router's.
// CHECK: torch.aten.topk
!scores = !torch.vtensor<[?,5],f32>
!best = !torch.vtensor<[?,2],f32>
!ids = !torch.vtensor<[?,2],si64>
func.func @router(%scores: !scores) -> (!best, !scores, !torch.vtensor<[2,5],f32>) {
  %true = torch.constant.bool true
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %top:2 = torch.aten.topk %scores, %int2, %int1, %true, %true : !scores, !torch.int, !torch.int, !torch.bool, !torch.bool -> !best, !ids
  %best = torch.aten.gather %scores, %int1, %top#1, %true : !scores, !torch.int, !ids, !torch.bool -> !best
  %marked = torch.aten.scatter.value %scores, %int1, %top#1, %int0 : !scores, !torch.int, !ids, !torch.int -> !scores
  %across:2 = torch.aten.topk %scores, %int2, %int0, %true, %true
      : !scores, !torch.int, !torch.int, !torch.bool, !torch.bool -> !torch.vtensor<[2,5],f32>, !torch.vtensor<[2,5],si64>
  return %best, %marked, %across#0 : !best, !scores, !torch.vtensor<[2,5],f32>
}

// -----

// CHECK-LABEL: @gelu_and_a_near_miss
// CHECK: torch.aten.gelu %arg0
// CHECK-NOT: torch.aten.gelu
// CHECK: torch.aten.mul.Tensor %arg0
!x = !torch.vtensor<[?,5],f32>
func.func @gelu_and_a_near_miss(%x: !x) -> (!x, !x) {
  %one = torch.constant.int 1
  %half = torch.constant.float 0.5
  %root = torch.constant.float 0.70710678
  %halved = torch.aten.mul.Scalar %x, %half : !x, !torch.float -> !x
  %scaled = torch.aten.mul.Scalar %x, %root : !x, !torch.float -> !x
  %erf = torch.aten.erf %scaled : !x -> !x
  %sum = torch.aten.add.Scalar %erf, %one, %one : !x, !torch.int, !torch.int -> !x
  %gelu = torch.aten.mul.Tensor %halved, %sum : !x, !x -> !x
  %twice = torch.aten.mul.Tensor %x, %sum : !x, !x -> !x
  return %gelu, %twice : !x, !x
}

// -----

// CHECK-LABEL: @filled_in_two_parts
// CHECK: %[[PARTS:[^ ]*]] = torch.prim.ListConstruct %arg1, %arg2
// CHECK: torch.aten.cat %[[PARTS]]
!whole = !torch.vtensor<[?,4],f32>
!half = !torch.vtensor<[?,2],f32>
func.func @filled_in_two_parts(%empty: !whole, %left: !half, %right: !half) -> !whole {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %0 = torch.aten.slice_scatter %empty, %left, %int1, %int0, %int2, %int1 : !whole, !half, !torch.int, !torch.int, !torch.int, !torch.int -> !whole
  %1 = torch.aten.slice_scatter %0, %right, %int1, %int2, %int4, %int1 : !whole, !half, !torch.int, !torch.int, !torch.int, !torch.int -> !whole
  return %1 : !whole
}

// -----

// Multimodal RoPE on text: each axis has the same positions, so its sections rejoin.
// CHECK-LABEL: @sections_of_one_table
// CHECK: %[[COS:[^ ]*]] = torch.aten.cos {{.*}} -> !torch.vtensor<[1,?,4],f32>
// CHECK-NOT: torch.aten.{{cat|select|slice}}
// CHECK: %[[PLAIN:[^ ]*]] = torch.aten.view %[[COS]]
// Axes that differ do not.
// CHECK: torch.aten.cos %arg1
// CHECK: %[[MIXED:[^ ]*]] = torch.aten.cat
// CHECK: return %[[PLAIN]], %[[MIXED]]
!one = !torch.vtensor<[1,?,4],f32>
!axes = !torch.vtensor<[2,?,4],f32>
!table = !torch.vtensor<[?,4],f32>
!section = !torch.vtensor<[?,2],f32>
func.func @sections_of_one_table(%angles: !one, %different: !axes) -> (!table, !table) {
  %false = torch.constant.bool false
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %shape = torch.prim.ListConstruct %int2, %int-1, %int4 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %alike = torch.aten.expand %angles, %shape, %false : !one, !torch.list<int>, !torch.bool -> !axes
  %0 = torch.aten.cos %alike : !axes -> !axes
  %1 = torch.aten.select.int %0, %int0, %int0 : !axes, !torch.int, !torch.int -> !table
  %2 = torch.aten.select.int %0, %int0, %int1 : !axes, !torch.int, !torch.int -> !table
  %3 = torch.aten.slice.Tensor %2, %int1, %int1, %int4, %int2 : !table, !torch.int, !torch.int, !torch.int, !torch.int -> !section
  %plain = torch.aten.slice_scatter %1, %3, %int1, %int1, %int4, %int2 : !table, !section, !torch.int, !torch.int, !torch.int, !torch.int -> !table
  %4 = torch.aten.cos %different : !axes -> !axes
  %5 = torch.aten.select.int %4, %int0, %int0 : !axes, !torch.int, !torch.int -> !table
  %6 = torch.aten.select.int %4, %int0, %int1 : !axes, !torch.int, !torch.int -> !table
  %7 = torch.aten.slice.Tensor %5, %int1, %int0, %int2, %int1 : !table, !torch.int, !torch.int, !torch.int, !torch.int -> !section
  %8 = torch.aten.slice.Tensor %6, %int1, %int2, %int4, %int1 : !table, !torch.int, !torch.int, !torch.int, !torch.int -> !section
  %sections = torch.prim.ListConstruct %7, %8 : (!section, !section) -> !torch.list<vtensor>
  %mixed = torch.aten.cat %sections, %int1 : !torch.list<vtensor>, !torch.int -> !table
  return %plain, %mixed : !table, !table
}

// -----

// CHECK-LABEL: @complex_rope
// CHECK-NOT: torch.aten.polar
// CHECK: torch.aten.cos %arg1
// CHECK: torch.aten.sin %arg1
// CHECK: torch.aten.neg
// CHECK: torch.aten.add.Tensor {{.*}} -> !torch.vtensor<[?,6],f32>
// A product of two activations is no rotation by a table.
// CHECK-COUNT-1: torch.aten.view_as_real
// CHECK-NOT: torch.aten.view_as_real
!pairs = !torch.vtensor<[?,3,2],f32>
!angles = !torch.vtensor<[?,3],f32>
!complex = !torch.vtensor<[?,3],complex<f32>>
func.func @complex_rope(%x: !pairs, %angles: !angles, %lengths: !angles) -> (!pairs, !pairs) {
  %two = torch.constant.float 2.0
  %table = torch.aten.polar %lengths, %angles : !angles, !angles -> !complex
  %scaled = torch.aten.mul.Scalar %table, %two : !complex, !torch.float -> !complex
  %numbers = torch.aten.view_as_complex %x : !pairs -> !complex
  %product = torch.aten.mul.Tensor %numbers, %scaled : !complex, !complex -> !complex
  %rotated = torch.aten.view_as_real %product : !complex -> !pairs
  %square = torch.aten.mul.Tensor %numbers, %numbers : !complex, !complex -> !complex
  %squared = torch.aten.view_as_real %square : !complex -> !pairs
  return %rotated, %squared : !pairs, !pairs
}

// -----

// CHECK-LABEL: @best_expert_and_its_scale
// CHECK-NOT: torch.aten.{{max|index}}
// CHECK: torch.aten.amin {{.*}} -> !torch.vtensor<[?,1],f32>
// CHECK-NOT: torch.aten.{{max|index}}
// CHECK: torch.aten.sum.dim_IntList {{.*}} -> !torch.vtensor<[?,1],f32>
// Other indices might leave the table, and the largest along the tokens is no router's.
// CHECK: torch.aten.index.Tensor
// CHECK: torch.aten.max.dim
!scores = !torch.vtensor<[?,5],f32>
!best = !torch.vtensor<[?,1],f32>
!ids = !torch.vtensor<[?,1],si64>
!table = !torch.vtensor<[5],f32>
func.func @best_expert_and_its_scale(%scores: !scores, %any: !ids) -> (!best, !best, !torch.vtensor<[1,5],f32>) {
  %true = torch.constant.bool true
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %scales = torch.operator "kvpass.parameter"() {key = "scales"} : () -> !table
  %best:2 = torch.aten.max.dim %scores, %int1, %true : !scores, !torch.int, !torch.bool -> !best, !ids
  %chosen = torch.prim.ListConstruct %best#1 : (!ids) -> !torch.list<vtensor>
  %own = torch.aten.index.Tensor %scales, %chosen : !table, !torch.list<vtensor> -> !best
  %given = torch.prim.ListConstruct %any : (!ids) -> !torch.list<vtensor>
  %other = torch.aten.index.Tensor %scales, %given : !table, !torch.list<vtensor> -> !best
  %across:2 = torch.aten.max.dim %scores, %int0, %true
      : !scores, !torch.int, !torch.bool -> !torch.vtensor<[1,5],f32>, !torch.vtensor<[1,5],si64>
  return %own, %other, %across#0 : !best, !best, !torch.vtensor<[1,5],f32>
}

// -----

// CHECK-LABEL: @dense_mixture
// CHECK-NOT: torch.aten.bmm
// CHECK: "kvpass.expert_linear"{{.*}} -> !torch.vtensor<[?,2,6],f32>
// Where exp(-inf) + 1 is the gate, every expert counts.
// CHECK: torch.aten.bmm
// CHECK-NOT: "kvpass.expert_linear"
!x = !torch.vtensor<[?,4],f32>
!scores = !torch.vtensor<[?,5],f32>
!turned = !torch.vtensor<[5,?],f32>
!column = !torch.vtensor<[?,1],f32>
!in = !torch.vtensor<[5,?,4],f32>
!out = !torch.vtensor<[5,?,6],f32>
!weight = !torch.vtensor<[5,4,6],f32>
!y = !torch.vtensor<[?,6],f32>
func.func @dense_mixture(%x: !x, %scores: !scores) -> (!y, !y) {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %lowest = torch.constant.float 0xFFF0000000000000
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int4 = torch.constant.int 4
  %int5 = torch.constant.int 5
  %copies = torch.prim.ListConstruct %int5, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %column = torch.prim.ListConstruct %int-1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %by_expert = torch.prim.ListConstruct %int5, %int-1, %int4 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %first = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %weight = torch.operator "kvpass.parameter"() {key = "weight"} : () -> !weight
  %top:2 = torch.aten.topk %scores, %int2, %int1, %true, %true
      : !scores, !torch.int, !torch.int, !torch.bool, !torch.bool -> !torch.vtensor<[?,2],f32>, !torch.vtensor<[?,2],si64>
  %filled = torch.aten.full_like %scores, %lowest, %none, %none, %none, %none, %none
      : !scores, !torch.float, !torch.none, !torch.none, !torch.none, !torch.none, !torch.none -> !scores
  %kept = torch.aten.scatter.src %filled, %int1, %top#1, %top#0
      : !scores, !torch.int, !torch.vtensor<[?,2],si64>, !torch.vtensor<[?,2],f32> -> !scores
  %rows = torch.aten.repeat %x, %copies : !x, !torch.list<int> -> !x

  %gates = torch.aten.sigmoid %kept : !scores -> !scores
  %0 = torch.aten.t %gates : !scores -> !turned
  %1 = torch.aten.view %0, %column : !turned, !torch.list<int> -> !column
  %2 = torch.aten.mul.Tensor %rows, %1 : !x, !column -> !x
  %3 = torch.aten.view %2, %by_expert : !x, !torch.list<int> -> !in
  %4 = torch.aten.bmm %3, %weight : !in, !weight -> !out
  %sparse = torch.aten.sum.dim_IntList %4, %first, %false, %none : !out, !torch.list<int>, !torch.bool, !torch.none -> !y

  %powers = torch.aten.exp %kept : !scores -> !scores
  %open = torch.aten.add.Scalar %powers, %int1, %int1 : !scores, !torch.int, !torch.int -> !scores
  %5 = torch.aten.t %open : !scores -> !turned
  %6 = torch.aten.view %5, %column : !turned, !torch.list<int> -> !column
  %7 = torch.aten.mul.Tensor %rows, %6 : !x, !column -> !x
  %8 = torch.aten.view %7, %by_expert : !x, !torch.list<int> -> !in
  %9 = torch.aten.bmm %8, %weight : !in, !weight -> !out
  %dense = torch.aten.sum.dim_IntList %9, %first, %false, %none : !out, !torch.list<int>, !torch.bool, !torch.none -> !y
  return %sparse, %dense : !y, !y
}

// -----

// CHECK-LABEL: @residual_streams
// The streams are stacked after the token axis.
// CHECK: torch.aten.cat {{.*}} -> !torch.vtensor<[?,2,9],f32>
// CHECK-NOT: torch.aten.matmul
// CHECK: torch.aten.add.Tensor {{.*}} -> !torch.vtensor<[?,9,2],f32>
// A larger matrix for each token stays one.
// CHECK: torch.aten.matmul
!row = !torch.vtensor<[?,9],f32>
!streams = !torch.vtensor<[?,9,2],f32>
!small = !torch.vtensor<[?,2,2],f32>
!large = !torch.vtensor<[?,9,9],f32>
func.func @residual_streams(%a: !row, %b: !row, %small: !small, %large: !large) -> (!streams, !streams) {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %both = torch.prim.ListConstruct %a, %b : (!row, !row) -> !torch.list<vtensor>
  %stacked = torch.aten.stack %both, %int0 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[2,?,9],f32>
  %order = torch.prim.ListConstruct %int1, %int2, %int0 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %streams = torch.aten.permute %stacked, %order : !torch.vtensor<[2,?,9],f32>, !torch.list<int> -> !streams
  %mixed = torch.aten.matmul %streams, %small : !streams, !small -> !streams
  %other = torch.aten.matmul %large, %streams : !large, !streams -> !streams
  return %mixed, %other : !streams, !streams
}

// -----

// CHECK-LABEL: @angles_in_f64
// The weights' own expression keeps its precision.
// CHECK: torch.aten.exp {{.*}} -> !torch.vtensor<[4],f64>
// CHECK-NOT: <[?,4],f64>
// CHECK: torch.aten.cos {{.*}} -> !torch.vtensor<[?,4],f32>
!wide = !torch.vtensor<[?,4],f64>
!narrow = !torch.vtensor<[?,4],f32>
!table = !torch.vtensor<[4],f64>
func.func @angles_in_f64(%positions: !narrow) -> !narrow {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %f32 = torch.constant.int 6
  %f64 = torch.constant.int 7
  %logarithms = torch.vtensor.literal(dense<[0.0, -1.0, -2.0, -3.0]> : tensor<4xf64>) : !table
  %frequencies = torch.aten.exp %logarithms : !table -> !table
  %0 = torch.aten.to.dtype %positions, %f64, %false, %false, %none : !narrow, !torch.int, !torch.bool, !torch.bool, !torch.none -> !wide
  %1 = torch.aten.mul.Tensor %0, %frequencies : !wide, !table -> !wide
  %2 = torch.aten.cos %1 : !wide -> !wide
  %3 = torch.aten.to.dtype %2, %f32, %false, %false, %none : !wide, !torch.int, !torch.bool, !torch.bool, !torch.none -> !narrow
  return %3 : !narrow
}

// -----

// CHECK-LABEL: @padded_before_the_tokens
// CHECK: "kvpass.causal_conv"
// Padding after them lets a token see the next.
// CHECK: torch.aten.conv1d
// CHECK-NOT: "kvpass.causal_conv"
!x = !torch.vtensor<[1,4,?],f32>
!weight = !torch.vtensor<[4,1,2],f32>
!ints = !torch.list<int>
func.func @padded_before_the_tokens(%x: !x) -> (!x, !x) {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int4 = torch.constant.int 4
  %zero = torch.prim.ListConstruct %int0 : (!torch.int) -> !ints
  %one = torch.prim.ListConstruct %int1 : (!torch.int) -> !ints
  %before = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !ints
  %after = torch.prim.ListConstruct %int0, %int1 : (!torch.int, !torch.int) -> !ints
  %weight = torch.operator "kvpass.parameter"() {key = "weight"} : () -> !weight
  %0 = torch.aten.constant_pad_nd %x, %before, %int0 : !x, !ints, !torch.int -> !x
  %causal = torch.aten.conv1d %0, %weight, %none, %one, %zero, %one, %int4 : !x, !weight, !torch.none, !ints, !ints, !ints, !torch.int -> !x
  %1 = torch.aten.constant_pad_nd %x, %after, %int0 : !x, !ints, !torch.int -> !x
  %ahead = torch.aten.conv1d %1, %weight, %none, %one, %zero, %one, %int4 : !x, !weight, !torch.none, !ints, !ints, !ints, !torch.int -> !x
  return %causal, %ahead : !x, !x
}

// -----

// CHECK-LABEL: @shifted_by_a_token
// CHECK: "kvpass.causal_conv"
// This one drops the first token, and not the last.
// CHECK: torch.aten.cat
// CHECK-NOT: "kvpass.causal_conv"
!x = !torch.vtensor<[1,?,4],f32>
!first = !torch.vtensor<[1,1,4],f32>
func.func @shifted_by_a_token(%x: !x) -> (!x, !x) {
  %none = torch.constant.none
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %first = torch.operator "kvpass.parameter"() {key = "first"} : () -> !first
  %0 = torch.aten.slice.Tensor %x, %int1, %none, %int-1, %int1 : !x, !torch.int, !torch.none, !torch.int, !torch.int -> !x
  %1 = torch.prim.ListConstruct %first, %0 : (!first, !x) -> !torch.list<vtensor>
  %shifted = torch.aten.cat %1, %int1 : !torch.list<vtensor>, !torch.int -> !x
  %2 = torch.aten.slice.Tensor %x, %int1, %int1, %none, %int1 : !x, !torch.int, !torch.int, !torch.none, !torch.int -> !x
  %3 = torch.prim.ListConstruct %first, %2 : (!first, !x) -> !torch.list<vtensor>
  %replaced = torch.aten.cat %3, %int1 : !torch.list<vtensor>, !torch.int -> !x
  return %shifted, %replaced : !x, !x
}
