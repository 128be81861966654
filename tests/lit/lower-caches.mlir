// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache="context=100 max-sequences=3" -o %t
// RUN: kvpass-opt %t --lower-caches --lower-caches | FileCheck %s

// The sizes are in no type, so that a loader can choose others.
// CHECK: util.initializer attributes {kvpass.default_sizes}
// CHECK: %[[SLOTS:.*]] = util.optimization_barrier %c3
// CHECK: util.global.store %[[SLOTS]], @pages.slots
// CHECK: util.global.store %c100, @pages.context
// CHECK: util.global.store %c6, @pages.count.0
// CHECK: util.global private mutable @pages.table : tensor<?xi32>
// CHECK: util.global private mutable @cache.0.keys {{.*}} : tensor<?x64x2x2xf16>
// CHECK: util.global private mutable @cache.0.values {{.*}} : tensor<?x64x2x2xf16>
// CHECK-COUNT-2: flow.tensor.alloca : tensor<?x64x2x2xf16>{%pages.count.0}

// Attention reads the pools that the write gives back, by the same table.
// CHECK-LABEL: func.func @layer
// CHECK: %[[POOLS:[0-9]+]]:2 = call @write_cache_0({{.*}}, %pages.table, %cache.0.keys, %cache.0.values)
// CHECK-NEXT: util.global.store %[[POOLS]]#0, @cache.0.keys
// CHECK-NEXT: util.global.store %[[POOLS]]#1, @cache.0.values
// CHECK: call @cached_attention_1({{.*}}, %pages.table, %[[POOLS]]#0, %[[POOLS]]#1)
// CHECK-LABEL: func.func private @write_cache_0
// CHECK-COUNT-2: iree_linalg_ext.scatter
// CHECK-LABEL: func.func private @cached_attention_1
// CHECK-NOT: iree_linalg_ext.scatter

// The passes before the cache leave a cached module as it is.
// RUN: kvpass-opt %t --inject-positions -o %t.positions
// RUN: kvpass-opt %t.positions --inject-positions --inject-kv-cache="context=100 max-sequences=3" | diff - %t.positions

// Under a split by tokens, each device has a table, and half of each page's tokens.
// RUN: kvpass-opt %S/Inputs/layer.mlir --shard="devices=4 split=tokens" --inject-kv-cache=context=100 --lower-caches \
// RUN:   | FileCheck %s --check-prefix=TOKENS
// TOKENS: pools = [{page_tokens = 64 : i64, window = 0 : i64}]
// TOKENS: util.global private mutable @pages.table.d3 {stream.affinity = #hal.device.promise<@d3>}
// TOKENS: util.global private mutable @cache.0.keys.d3 {{.*}}<@d3>} : tensor<?x32x1x2xf16>
// TOKENS: flow.tensor.alloca {{.*}}<@d3>
// TOKENS: call @write_cache_{{.*}}, %pages.table.d0, %cache.0.keys.d0, %cache.0.values.d0)
// TOKENS: call @write_cache_{{.*}}, %pages.table.d3, %cache.0.keys.d3, %cache.0.values.d3)

// RUN: sed 's/kv_heads = 2 : i64, name/kv_heads = 3 : i64, name/' %t | not kvpass-opt --lower-caches 2>&1 \
// RUN:   | FileCheck %s --check-prefix=MISMATCH
// MISMATCH: error: malformed kvpass.write_cache: its keys and values are not its cache's

// RUN: sed 's/kvpass.cache_sizes/other.sizes/' %t | not kvpass-opt --lower-caches 2>&1 | FileCheck %s --check-prefix=UNSIZED
// UNSIZED: error: the module has caches and no kvpass.cache_sizes
