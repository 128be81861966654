// RUN: kvpass-opt %S/Inputs/layer.mlir --replicate-kv-heads=repeat=2 -o %t
// RUN: FileCheck %s --input-file %t
// RUN: kvpass-opt %t --replicate-kv-heads=repeat=2 | diff - %t

// Heads 0, 0, 1, 1, of the weights and of the biases.
// CHECK-DAG: %[[K_WEIGHT:[^ ]*]] = {{.*}}key = "k_weight"
// CHECK-DAG: %[[K_BIAS:[^ ]*]] = {{.*}}key = "k_bias"
// CHECK-DAG: %[[V_WEIGHT:[^ ]*]] = {{.*}}key = "v_weight"
// CHECK-DAG: %[[V_BIAS:[^ ]*]] = {{.*}}key = "v_bias"
// CHECK: dense<[0, 1, 0, 1, 2, 3, 2, 3]>
// CHECK: %[[BIAS:[^ ]*]] = torch.aten.index_select %[[K_BIAS]],
// CHECK: dense<[0, 1, 0, 1, 2, 3, 2, 3]>
// CHECK: %[[WEIGHT:[^ ]*]] = torch.aten.index_select %[[K_WEIGHT]],
// CHECK: torch.aten.linear %arg0, %[[WEIGHT]], %[[BIAS]]
// CHECK: torch.aten.index_select %[[V_BIAS]],
// CHECK: torch.aten.index_select %[[V_WEIGHT]],
// CHECK: head_map = [0, 1, 2, 3], kv_repeat = 2 : i64, {{.*}}original_kv_heads = 2

// RUN: kvpass-opt %S/Inputs/layer.mlir --replicate-kv-heads=devices=3 | FileCheck %s --check-prefix=THREE
// Three devices need one more head, not two.
// THREE: dense<[0, 1, 0, 1, 2, 3]>
// THREE: head_map = [0, 1, 2, 2]

// RUN: kvpass-opt %S/Inputs/layer.mlir --replicate-kv-heads --replicate-kv-heads=devices=2 \
// RUN:   --replicate-kv-heads="devices=4 split=tokens" | FileCheck %s --check-prefix=NONE
// NONE-NOT: index_select
// NONE: head_map = [0, 0, 1, 1]

// RUN: not kvpass-opt %S/Inputs/layer.mlir --replicate-kv-heads=repeat=3 2>&1 | FileCheck %s --check-prefix=UNFIT
// UNFIT: layer.mlir:{{[0-9]+}}: error: --kv-repeat 3 does not fit 4 query heads on 2 KV heads; the factors that fit are 1, 2
