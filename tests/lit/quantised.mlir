// RUN: sed 's/key = "\(.*_weight\)"/key = "\1", stored = "int4", grouping = "g"/' %S/Inputs/layer.mlir > %t
// RUN: kvpass-opt %t --replicate-kv-heads=repeat=2 --inject-kv-cache="context=50 kv-dtype=int8" -o %t.cached
// RUN: FileCheck %s < %t.cached

// A selection rests on the one parameter that stands for the codes, the scales and the zeros.
// CHECK: %[[K:.*]] = torch.operator "kvpass.parameter"() {grouping = "g", key = "k_weight", stored = "int4"}
// CHECK: torch.aten.index_select %[[K]],
// CHECK: cache = {dtype = "int8", key_width = 2 : i64, kv_heads = 4

// Each key and value of 2 columns has 2 more for its scale.
// RUN: kvpass-opt %t.cached --lower-attention | FileCheck %s --check-prefix=LOWERED
// LOWERED: util.global private mutable @cache.0.keys {{.*}} : tensor<?x64x4x4xi8>

// RUN: not kvpass-opt %t.cached --offload-to-kernels 2>&1 | FileCheck %s --check-prefix=UNPACKED
// UNPACKED: error: quantised weights are packed from their checkpoint
