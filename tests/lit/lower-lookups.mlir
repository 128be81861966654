// RUN: kvpass-opt %s --lower-lookups --lower-lookups | FileCheck %s

// CHECK: %[[OWN:.+]] = torch.aten.sub.Scalar %arg1, %int50,
// CHECK: %[[CLAMPED:.+]] = torch.aten.clamp %[[OWN]], %int0, %int6
// CHECK: torch.aten.eq.Tensor %[[OWN]], %[[CLAMPED]]
// CHECK: %[[ROWS:.+]] = torch.aten.embedding %arg0, %[[CLAMPED]]
// CHECK: torch.aten.where.ScalarOther %{{.+}}, %[[ROWS]], %float0
!table = !torch.vtensor<[7,4],f32>
!ids = !torch.vtensor<[1,?],si64>
!rows = !torch.vtensor<[1,?,4],f32>
func.func @embedder(%table: !table, %ids: !ids) -> !rows {
  %rows = torch.operator "kvpass.lookup"(%table, %ids) {first_id = 50} : (!table, !ids) -> !rows
  return %rows : !rows
}
