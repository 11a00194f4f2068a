"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[B, "rows + 1", 4]>):
    %limit = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.5)>} : () -> !onnx.tensor<f32[]>
    %bias = "onnx.Constant"() {value = #onnx.value<random(f32, [4], 1)>} : () -> !onnx.tensor<f32[4]>
    %capped = "onnx.Clip"(%x, %limit) <{absent = #onnx.value<[1]>}> : (!onnx.tensor<f32[B, "rows + 1", 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[B, "rows + 1", 4]>
    %gelu = "onnx.custom"(%capped) <{kind = #onnx.value<"com.microsoft::QuickGelu">}> {alpha = #onnx.value<1.5>} : (!onnx.tensor<f32[B, "rows + 1", 4]>) -> !onnx.tensor<f32[B, "rows + 1", 4]>
    %sizes = "onnx.dims"() {values = #onnx.value<[B, 4*B + 1, ceildiv(B, 2), floordiv(B, 2), min(2, B), max(2, B)]>} : () -> !onnx.tensor<i64[6]>
    %found = "onnx.NonZero"(%x) : (!onnx.tensor<f32[B, "rows + 1", 4]>) -> !onnx.tensor<i64[3, ?0]>
    %top = "onnx.ReduceMax"(%x) {keepdims = #onnx.value<0>} : (!onnx.tensor<f32[B, "rows + 1", 4]>) -> !onnx.tensor<f32[]>
    %large = "onnx.Greater"(%top, %limit) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[]>) -> !onnx.tensor<bool[]>
    %chosen = "onnx.If"(%large) <{regions = #onnx.value<["then_branch", "else_branch"]>}> ({
      %negated = "onnx.Neg"(%bias) : (!onnx.tensor<f32[4]>) -> !onnx.tensor<f32[4]>
      "onnx.return"(%negated) {names = #onnx.value<["negated"]>, types = #onnx.value<[f32[4]]>} : (!onnx.tensor<f32[4]>) -> ()
    }, {
      %positive = "onnx.Abs"(%bias) : (!onnx.tensor<f32[4]>) -> !onnx.tensor<f32[4]>
      "onnx.return"(%positive) {names = #onnx.value<["positive"]>, types = #onnx.value<[f32[4]]>} : (!onnx.tensor<f32[4]>) -> ()
    }) : (!onnx.tensor<bool[]>) -> !onnx.tensor<f32[4]>
    %count = "onnx.Constant"() {value = #onnx.value<dense(i64, [], 3)>} : () -> !onnx.tensor<i64[]>
    %looped = "onnx.Loop"(%count, %chosen) <{absent = #onnx.value<[1]>, regions = #onnx.value<["body"]>}> ({
    ^bb0(%i: !onnx.tensor<i64[]>, %go: !onnx.tensor<bool[]>, %sum: !onnx.tensor<f32[4]>):
      %again = "onnx.Identity"(%go) : (!onnx.tensor<bool[]>) -> !onnx.tensor<bool[]>
      %next = "onnx.Add"(%sum, %bias) : (!onnx.tensor<f32[4]>, !onnx.tensor<f32[4]>) -> !onnx.tensor<f32[4]>
      "onnx.return"(%again, %next) {names = #onnx.value<["again", "next"]>, types = #onnx.value<[bool[], f32[4]]>} : (!onnx.tensor<bool[]>, !onnx.tensor<f32[4]>) -> ()
    }) : (!onnx.tensor<i64[]>, !onnx.tensor<f32[4]>) -> !onnx.tensor<f32[4]>
    %list = "onnx.SequenceConstruct"(%bias, %looped) : (!onnx.tensor<f32[4]>, !onnx.tensor<f32[4]>) -> !onnx.container<seq<f32[4]>>
    %joined = "onnx.ConcatFromSequence"(%list) {axis = #onnx.value<0>} : (!onnx.container<seq<f32[4]>>) -> !onnx.tensor<f32[8]>
    "onnx.return"(%gelu, %sizes, %found, %joined) {names = #onnx.value<["gelu", "sizes", "found", "joined"]>, types = #onnx.value<[f32[B, "rows + 1", 4], i64[6], i64[3, ?0], f32[8]]>} : (!onnx.tensor<f32[B, "rows + 1", 4]>, !onnx.tensor<i64[6]>, !onnx.tensor<i64[3, ?0]>, !onnx.tensor<f32[8]>) -> ()
  }) {sym_name = #onnx.value<"control">, opsets = #onnx.value<{com.microsoft = 1}>} : () -> ()
}) : () -> ()
