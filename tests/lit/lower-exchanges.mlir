// RUN: kvpass-opt %S/Inputs/exchanges.mlir --lower-exchanges --lower-exchanges | FileCheck %s

// Each dispatch takes the first result of the one before it, and equal exchanges share an entry.
// CHECK-NOT: torch.operator
// CHECK: flow.dispatch @exchanges::@sum_ranks_0(
// CHECK: %[[B:[0-9]+]]:2 = flow.dispatch @exchanges::@sum_ranks_0(
// CHECK: %[[DONE:.+]] = torch_c.from_builtin_tensor %[[B]]#0
// CHECK: %[[AFTER:.+]] = torch_c.to_builtin_tensor %[[DONE]]
// CHECK: flow.dispatch @exchanges::@sum_ranks_1(%{{[0-9]+}}, %[[AFTER]],
// CHECK: flow.dispatch @exchanges::@receive_from_2(
// CHECK: flow.dispatch @exchanges::@send_to_3(
// The result is tied to what it passes on, so nothing is copied.
// CHECK: flow.dispatch @exchanges::@finish_4({{.*}}-> (tensor<1xi32>, %{{[0-9]+}}{
// CHECK-NOT: torch.operator

// CHECK-LABEL: func.func @receive_from_2
// CHECK-DAG: arith.constant 2 : index
// CHECK-DAG: %[[ROW:.+]] = arith.constant 16 : index
// CHECK: arith.muli %{{.+}}, %[[ROW]]
// CHECK: call @kvpass_exchange
// CHECK-LABEL: func.func @finish_4
// CHECK-NEXT: return
