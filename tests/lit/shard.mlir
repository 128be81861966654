// RUN: kvpass-opt %S/Inputs/layer.mlir --shard=devices=3 -o %t
// RUN: FileCheck %s --input-file %t
// RUN: kvpass-opt %t --shard=devices=3 | diff - %t

// CHECK: module attributes {kvpass.devices = 3 : i64}
// CHECK: "kvpass.attention"{{.*}}head_map = [0], kvpass.device = 0
// CHECK: "kvpass.attention"{{.*}}head_map = [0], kvpass.device = 1
// CHECK: "kvpass.attention"{{.*}}head_map = [0, 0], kvpass.device = 2
// The output projection, whose bias is added once.
// CHECK: torch.aten.linear {{.*}} !torch.vtensor<[5,2],f32>, !torch.vtensor<[5],f32> ->
// CHECK: torch.aten.linear {{.*}} !torch.vtensor<[5,2],f32>, !torch.none ->
// CHECK: torch.aten.linear {{.*}} !torch.vtensor<[5,4],f32>, !torch.none ->
// CHECK: %[[SUM:[0-9]+]]:3 = torch.operator "kvpass.all_reduce"
// CHECK: torch.aten.add.Tensor %arg0, %[[SUM]]#0, {{.*}}kvpass.device = 0
// CHECK: torch.aten.add.Tensor %arg0, %[[SUM]]#1, {{.*}}kvpass.device = 1
// The MLP's 7 columns as 3, 2 and 2.
// CHECK: torch.aten.relu {{.*}}kvpass.device = 0{{.*}}[1,?,3]
// CHECK: torch.aten.relu {{.*}}kvpass.device = 1{{.*}}[1,?,2]
// CHECK: torch.aten.relu {{.*}}kvpass.device = 2{{.*}}[1,?,2]
// CHECK: "kvpass.all_reduce"
// CHECK-NOT: "kvpass.all_reduce"
// CHECK-COUNT-3: torch.aten.linear {{.*}} -> !torch.vtensor<[1,?,3],f32>
// CHECK: torch.aten.cat {{.*}}kvpass.device = 0{{.*}} -> !torch.vtensor<[1,?,9],f32>

// RUN: kvpass-opt %S/Inputs/layer.mlir --shard="devices=4 split=tokens" --inject-kv-cache=context=101 \
// RUN:   | FileCheck %s --check-prefix=TOKENS
// Two groups of two devices. Each device projects half of its group's queries.
// TOKENS: torch.aten.linear {{.*}}kvpass.device = 0{{.*}} -> !torch.vtensor<[1,?,2],f32>
// TOKENS: torch.aten.linear {{.*}}kvpass.device = 1{{.*}} -> !torch.vtensor<[1,?,2],f32>
// TOKENS: "kvpass.write_cache"{{.*}}name = "cache.0", token_parts = 2{{.*}}kvpass.device = 0
// TOKENS: :2 = torch.operator "kvpass.attention"{{.*}}kvpass.device = 0{{.*}}f64, token_parts = 2
// TOKENS: "kvpass.write_cache"{{.*}}name = "cache.0", token_part = 1 : i64, token_parts = 2{{.*}}kvpass.device = 1
// TOKENS: :2 = torch.operator "kvpass.attention"{{.*}}kvpass.device = 1{{.*}}token_part = 1 : i64, token_parts = 2
// TOKENS: torch.aten.maximum
// TOKENS: torch.aten.exp

// RUN: kvpass-opt %S/Inputs/layer.mlir --shard=shares=1,3 | FileCheck %s --check-prefix=SHARES
// SHARES: "kvpass.attention"{{.*}}head_map = [0], kvpass.device = 0
// SHARES: "kvpass.attention"{{.*}}head_map = [0, 1, 1], kvpass.device = 1
// SHARES: torch.aten.relu {{.*}}kvpass.device = 0{{.*}}[1,?,2]
// SHARES: torch.aten.relu {{.*}}kvpass.device = 1{{.*}}[1,?,5]
// SHARES: "kvpass.all_reduce"
// SHARES: torch.aten.linear {{.*}}kvpass.device = 0{{.*}} -> !torch.vtensor<[1,?,2],f32>
// SHARES: torch.aten.linear {{.*}}kvpass.device = 1{{.*}} -> !torch.vtensor<[1,?,7],f32>

// RUN: kvpass-opt %S/Inputs/layer.mlir --shard="shares=1,2 split=tokens" --inject-kv-cache \
// RUN:   | FileCheck %s --check-prefix=PARTS
// The second device has two of the three parts, each in a cache of its own, and merges them before it sends.
// PARTS: "kvpass.write_cache"{{.*}}name = "cache.0", token_parts = 3{{.*}}kvpass.device = 0
// PARTS: "kvpass.write_cache"{{.*}}name = "cache.0", token_part = 1 : i64, token_parts = 3{{.*}}kvpass.device = 1
// PARTS: "kvpass.write_cache"{{.*}}name = "cache.0.1", token_part = 2 : i64, token_parts = 3{{.*}}kvpass.device = 1
// PARTS: torch.aten.log {{.*}}kvpass.device = 1
// PARTS-NOT: torch.aten.log

// RUN: not kvpass-opt %S/Inputs/layer.mlir --shard=devices=5 2>&1 | FileCheck %s --check-prefix=MANY
// MANY: error: cannot place 4 query heads on 5 devices

// RUN: not kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache --shard=devices=2 2>&1 | FileCheck %s --check-prefix=LATE
// LATE: error: attention already has a cache; run `shard` before inject-kv-cache

// RUN: kvpass-opt %S/Inputs/hybrid.mlir --shard=devices=3 | FileCheck %s --check-prefix=STATE
// Each device convolves once, the channels of its own heads. Two of them need the second key head.
// STATE: "kvpass.causal_conv"{{.*}}held = {{\[\[0, 2], \[4, 8]]}}, kvpass.device = 0 : i64, layer = 0
// STATE: "kvpass.causal_conv"{{.*}}held = {{\[\[2, 4], \[8, 10]]}}, kvpass.device = 1 : i64, layer = 0
// STATE: "kvpass.causal_conv"{{.*}}held = {{\[\[2, 4], \[10, 12]]}}, kvpass.device = 2 : i64, layer = 0
// STATE-NOT: "kvpass.causal_conv"
// STATE: "kvpass.delta_rule"{{.*}}group = 2 : i64, held = {{\[\[0, 2]]}}, kvpass.device = 0
// STATE: "kvpass.delta_rule"{{.*}}group = 2 : i64, held = {{\[\[2, 3]]}}, kvpass.device = 1
// STATE: "kvpass.delta_rule"{{.*}}group = 2 : i64, held = {{\[\[3, 4]]}}, kvpass.device = 2

// RUN: kvpass-opt %S/Inputs/hybrid.mlir --shard=shares=3,1 | FileCheck %s --check-prefix=STATE-SHARES
// STATE-SHARES: "kvpass.causal_conv"{{.*}}held = {{\[\[0, 10]]}}, kvpass.device = 0
// STATE-SHARES: "kvpass.causal_conv"{{.*}}held = {{\[\[2, 4], \[10, 12]]}}, kvpass.device = 1
// STATE-SHARES: "kvpass.delta_rule"{{.*}}held = {{\[\[0, 3]]}}, kvpass.device = 0
// STATE-SHARES: "kvpass.delta_rule"{{.*}}held = {{\[\[3, 4]]}}, kvpass.device = 1
