// RUN: kvpass-opt %S/Inputs/hybrid.mlir --inject-kv-cache=context=100 --inject-state --lower-state --lower-state | FileCheck %s
// Two pages for the sequence, four spare ones, and one for the milestone that the context reaches.
// CHECK: util.global.store %c7, @pages.count.1
// CHECK: @state.0 {{.*}} kvpass.cache_pool = 1 : i64} : tensor<?x24xf32>
// CHECK: @state.1 {{.*}} kvpass.cache_pool = 1 : i64} : tensor<?x16xf32>
// CHECK: flow.dispatch @convolve_channel_0
// CHECK: util.global.store {{.*}}, @state.0
// CHECK: flow.dispatch @scan_column_1
// CHECK: util.global.store {{.*}}, @state.1

// RUN: not kvpass-opt %S/Inputs/hybrid.mlir --lower-state 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: error: kvpass.causal_conv needs a state to run in; run inject-state first
