// RUN: kvpass-opt %s --copy-gathered-slices --copy-gathered-slices | FileCheck %s

// Of a slice, through a view; and not of a whole tensor.
// CHECK: %[[VIEW:.*]] = tensor.collapse_shape
// CHECK: %[[COPY:.*]] = flow.tensor.clone %[[VIEW]] : tensor<?x10xf32>
// CHECK-NOT: flow.tensor.clone
// CHECK: tensor.extract %[[COPY]][
// CHECK: tensor.extract %arg0[
func.func @gather(%x: tensor<?x4x10xf32>, %count: index, %rows: tensor<3xindex>) -> tensor<3xf32> {
  %one = arith.constant 1 : index
  %slice = tensor.extract_slice %x[0, 1, 0] [%count, 1, 10] [1, 1, 1] : tensor<?x4x10xf32> to tensor<?x1x10xf32>
  %view = tensor.collapse_shape %slice [[0, 1], [2]] : tensor<?x1x10xf32> into tensor<?x10xf32>
  %empty = tensor.empty() : tensor<3xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%rows : tensor<3xindex>) outs(%empty : tensor<3xf32>) {
  ^bb0(%row: index, %unused: f32):
    %a = tensor.extract %view[%row, %one] : tensor<?x10xf32>
    %b = tensor.extract %x[%row, %one, %one] : tensor<?x4x10xf32>
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<3xf32>
  return %y : tensor<3xf32>
}
