onnx.graph @control(%x: f32[B, "rows + 1", 4]) attributes {opsets = {"com.microsoft" = 1}} {
  %limit = onnx.Constant 0.5 : f32[]
  %bias = onnx.Constant random(1) : f32[4]
  %capped = onnx.Clip %x, none, %limit : f32[B, "rows + 1", 4]
  %gelu = onnx.custom "com.microsoft::QuickGelu" %capped {alpha = 1.5} : f32[B, "rows + 1", 4]
  %sizes = onnx.dims {values = [B, 4*B + 1, ceildiv(B, 2), floordiv(B, 2), min(B, 2), max(B, 2)]} : i64[6]
  %found = onnx.NonZero %x : i64[3, ?0]
  %top = onnx.ReduceMax %x {keepdims = 0} : f32[]
  %large = onnx.Greater %top, %limit : bool[]
  %chosen = onnx.If %large : f32[4] region then_branch() {
    %negated = onnx.Neg %bias : f32[4]
    onnx.return %negated
  } region else_branch() {
    %positive = onnx.Abs %bias : f32[4]
    onnx.return %positive
  }
  %count = onnx.Constant 3 : i64[]
  %looped = onnx.Loop %count, none, %chosen : f32[4] region body(%i: i64[], %go: bool[], %sum: f32[4]) {
    %again = onnx.Identity %go : bool[]
    %next = onnx.Add %sum, %bias : f32[4]
    onnx.return %again, %next
  }
  %list = onnx.SequenceConstruct %bias, %looped : seq<f32[4]>
  %joined = onnx.ConcatFromSequence %list {axis = 0} : f32[8]
  onnx.return %gelu, %sizes, %found, %joined
}
