"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%ids: !onnx.tensor<i64[B, S]>, %past_key: !onnx.tensor<f32[B, 2, P, 4]>, %past_value: !onnx.tensor<f32[B, 2, P, 4]>):
    %table = "onnx.Constant"() {value = #onnx.value<random(f32, [24, 16], 1)>} : () -> !onnx.tensor<f32[24, 16]>
    %wq = "onnx.Constant"() {value = #onnx.value<random(f32, [16, 24], 2)>} : () -> !onnx.tensor<f32[16, 24]>
    %wk = "onnx.Constant"() {value = #onnx.value<random(f32, [16, 8], 3)>} : () -> !onnx.tensor<f32[16, 8]>
    %wv = "onnx.Constant"() {value = #onnx.value<random(f32, [16, 8], 4)>} : () -> !onnx.tensor<f32[16, 8]>
    %wo = "onnx.Constant"() {value = #onnx.value<random(f32, [24, 16], 5)>} : () -> !onnx.tensor<f32[24, 16]>
    %up = "onnx.Constant"() {value = #onnx.value<random(f32, [32, 16], 6)>} : () -> !onnx.tensor<f32[32, 16]>
    %down = "onnx.Constant"() {value = #onnx.value<random(f32, [32, 16], 7)>} : () -> !onnx.tensor<f32[32, 16]>
    %x = "onnx.Gather"(%table, %ids) : (!onnx.tensor<f32[24, 16]>, !onnx.tensor<i64[B, S]>) -> !onnx.tensor<f32[B, S, 16]> loc("embed")
    %q = "onnx.MatMul"(%x, %wq) : (!onnx.tensor<f32[B, S, 16]>, !onnx.tensor<f32[16, 24]>) -> !onnx.tensor<f32[B, S, 24]> loc("layers.0.q")
    %k = "onnx.MatMul"(%x, %wk) : (!onnx.tensor<f32[B, S, 16]>, !onnx.tensor<f32[16, 8]>) -> !onnx.tensor<f32[B, S, 8]> loc("layers.0.k")
    %v = "onnx.MatMul"(%x, %wv) : (!onnx.tensor<f32[B, S, 16]>, !onnx.tensor<f32[16, 8]>) -> !onnx.tensor<f32[B, S, 8]> loc("layers.0.v")
    %q_rows = "onnx.Reshape"(%q) : (!onnx.tensor<f32[B, S, 24]>) -> !onnx.tensor<f32[B, S, 6, 4]>
    %q_heads = "onnx.Transpose"(%q_rows) {perm = #onnx.value<[0, 2, 1, 3]>} : (!onnx.tensor<f32[B, S, 6, 4]>) -> !onnx.tensor<f32[B, 6, S, 4]>
    %k_rows = "onnx.Reshape"(%k) : (!onnx.tensor<f32[B, S, 8]>) -> !onnx.tensor<f32[B, S, 2, 4]>
    %k_heads = "onnx.Transpose"(%k_rows) {perm = #onnx.value<[0, 2, 1, 3]>} : (!onnx.tensor<f32[B, S, 2, 4]>) -> !onnx.tensor<f32[B, 2, S, 4]>
    %v_rows = "onnx.Reshape"(%v) : (!onnx.tensor<f32[B, S, 8]>) -> !onnx.tensor<f32[B, S, 2, 4]>
    %v_heads = "onnx.Transpose"(%v_rows) {perm = #onnx.value<[0, 2, 1, 3]>} : (!onnx.tensor<f32[B, S, 2, 4]>) -> !onnx.tensor<f32[B, 2, S, 4]>
    %heads, %key, %value = "onnx.Attention"(%q_heads, %k_heads, %v_heads, %past_key, %past_value) <{absent = #onnx.value<[3]>}> {is_causal = #onnx.value<1>} : (!onnx.tensor<f32[B, 6, S, 4]>, !onnx.tensor<f32[B, 2, S, 4]>, !onnx.tensor<f32[B, 2, S, 4]>, !onnx.tensor<f32[B, 2, P, 4]>, !onnx.tensor<f32[B, 2, P, 4]>) -> (!onnx.tensor<f32[B, 6, S, 4]>, !onnx.tensor<f32[B, 2, P + S, 4]>, !onnx.tensor<f32[B, 2, P + S, 4]>)
    %rows = "onnx.Transpose"(%heads) {perm = #onnx.value<[0, 2, 1, 3]>} : (!onnx.tensor<f32[B, 6, S, 4]>) -> !onnx.tensor<f32[B, S, 6, 4]>
    %a = "onnx.Reshape"(%rows) : (!onnx.tensor<f32[B, S, 6, 4]>) -> !onnx.tensor<f32[B, S, 24]>
    %o = "onnx.MatMul"(%a, %wo) : (!onnx.tensor<f32[B, S, 24]>, !onnx.tensor<f32[24, 16]>) -> !onnx.tensor<f32[B, S, 16]> loc("layers.0.o")
    %"/add/output_0" = "onnx.Add"(%x, %o) : (!onnx.tensor<f32[B, S, 16]>, !onnx.tensor<f32[B, S, 16]>) -> !onnx.tensor<f32[B, S, 16]>
    %up_t = "onnx.Transpose"(%up) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[32, 16]>) -> !onnx.tensor<f32[16, 32]>
    %h = "onnx.MatMul"(%"/add/output_0", %up_t) : (!onnx.tensor<f32[B, S, 16]>, !onnx.tensor<f32[16, 32]>) -> !onnx.tensor<f32[B, S, 32]> loc("layers.0.up")
    %g = "onnx.Tanh"(%h) : (!onnx.tensor<f32[B, S, 32]>) -> !onnx.tensor<f32[B, S, 32]>
    %d = "onnx.MatMul"(%g, %down) : (!onnx.tensor<f32[B, S, 32]>, !onnx.tensor<f32[32, 16]>) -> !onnx.tensor<f32[B, S, 16]> loc("layers.0.down")
    %head = "onnx.Transpose"(%table) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[24, 16]>) -> !onnx.tensor<f32[16, 24]>
    %logits = "onnx.MatMul"(%d, %head) : (!onnx.tensor<f32[B, S, 16]>, !onnx.tensor<f32[16, 24]>) -> !onnx.tensor<f32[B, S, 24]> loc("head")
    "onnx.return"(%logits, %key, %value) {names = #onnx.value<["logits", "present_key", "present_value"]>, types = #onnx.value<[f32[B, S, 24], f32[B, 2, P + S, 4], f32[B, 2, P + S, 4]]>} : (!onnx.tensor<f32[B, S, 24]>, !onnx.tensor<f32[B, 2, P + S, 4]>, !onnx.tensor<f32[B, 2, P + S, 4]>) -> ()
  }) {sym_name = #onnx.value<"decoder">} : () -> ()
}) : () -> ()
