// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache="context=50 max-sequences=2" --lower-attention \
// RUN:   | FileCheck %s
// CHECK: util.global private @k_weight = #flow.parameter.named<"model"::"k_weight"> : tensor<4x5xf32>
// CHECK-LABEL: func.func @layer
// CHECK-NOT: torch.operator
// CHECK: call @write_cache_0
// CHECK: call @cached_attention_1
// CHECK-NOT: torch.operator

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
