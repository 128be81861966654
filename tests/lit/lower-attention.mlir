// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache="context=50 max-sequences=2" --lower-attention \
// RUN:   | FileCheck %s
// CHECK: util.global private @k_weight = #flow.parameter.named<"model"::"k_weight"> : tensor<4x5xf32>
// CHECK-LABEL: func.func @layer
// CHECK-NOT: torch.operator
// CHECK: call @write_cache_0
// CHECK: call @cached_attention_1
// CHECK-NOT: torch.operator

// RUN: kvpass-opt %S/Inputs/layer.mlir --lower-attention | FileCheck %s --check-prefix=UNCACHED
// UNCACHED-NOT: mutable
// UNCACHED: torch.aten.matmul
// UNCACHED: torch.aten.ge.Scalar
// UNCACHED: torch.aten.softmax.int
// UNCACHED: torch.aten.matmul

// RUN: kvpass-opt %S/Inputs/layer.mlir --shard=devices=2 --inject-kv-cache=context=50 --lower-attention \
// RUN:   | FileCheck %s --check-prefix=SHARDED
// SHARDED: @cache.0.keys.d0 {{.*}}#hal.device.promise<@d0>{{.*}} : tensor<?x64x1x2xf16>
// SHARDED: @cache.0.keys.d1 {{.*}}#hal.device.promise<@d1>{{.*}} : tensor<?x64x1x2xf16>
// SHARDED-LABEL: func.func @layer
// SHARDED-NOT: torch.operator
// SHARDED: util.global.store {{.*}} @cache.0.keys.d0
// SHARDED: flow.tensor.transfer {{.*}} to #hal.device.promise<@d1>
// SHARDED: util.global.store {{.*}} @cache.0.keys.d1
// SHARDED: flow.tensor.transfer {{.*}} to #hal.device.promise<@d0>
// SHARDED-NOT: torch.operator

// RUN: not kvpass-opt %S/Inputs/layer.mlir --shard="devices=3 split=tokens" --lower-attention 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NEEDS-CACHE
// NEEDS-CACHE: error: attention that is split by tokens needs a cache
