!x = !torch.vtensor<[1,?,4],f32>
!done = !torch.vtensor<[1],si32>
func.func @decoder(%x: !x) -> !x {
  %a:2 = torch.operator "kvpass.sum_ranks"(%x, %x, %x) : (!x, !x, !x) -> (!done, !x)
  %y = torch.aten.relu %a#1 : !x -> !x
  %b:2 = torch.operator "kvpass.sum_ranks"(%x, %a#0, %y) : (!x, !done, !x) -> (!done, !x)
  %c:2 = torch.operator "kvpass.sum_ranks"(%x, %b#0) : (!x, !done) -> (!done, !x)
  %d:2 = torch.operator "kvpass.receive_from"(%x, %c#0) {peer = 2} : (!x, !done) -> (!done, !x)
  %e = torch.operator "kvpass.send_to"(%x, %d#0, %c#1) {peer = 1} : (!x, !done, !x) -> !done
  %f:2 = torch.operator "kvpass.finish"(%x, %e, %d#1) : (!x, !done, !x) -> (!done, !x)
  return %f#1 : !x
}
