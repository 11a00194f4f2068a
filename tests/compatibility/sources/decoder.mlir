onnx.graph @decoder(%ids: i64[B, S], %past_key: f32[B, 2, P, 4], %past_value: f32[B, 2, P, 4]) {
  %table = onnx.Constant random(1) : f32[24, 16]
  %wq = onnx.Constant random(2) : f32[16, 24]
  %wk = onnx.Constant random(3) : f32[16, 8]
  %wv = onnx.Constant random(4) : f32[16, 8]
  %wo = onnx.Constant random(5) : f32[24, 16]
  %up = onnx.Constant random(6) : f32[32, 16]
  %down = onnx.Constant random(7) : f32[32, 16]
  %x = onnx.Gather %table, %ids : f32[B, S, 16] loc("embed")
  %q = onnx.MatMul %x, %wq : f32[B, S, 24] loc("layers.0.q")
  %k = onnx.MatMul %x, %wk : f32[B, S, 8] loc("layers.0.k")
  %v = onnx.MatMul %x, %wv : f32[B, S, 8] loc("layers.0.v")
  %q_rows = onnx.Reshape %q : f32[B, S, 6, 4]
  %q_heads = onnx.Transpose %q_rows {perm = [0, 2, 1, 3]} : f32[B, 6, S, 4]
  %k_rows = onnx.Reshape %k : f32[B, S, 2, 4]
  %k_heads = onnx.Transpose %k_rows {perm = [0, 2, 1, 3]} : f32[B, 2, S, 4]
  %v_rows = onnx.Reshape %v : f32[B, S, 2, 4]
  %v_heads = onnx.Transpose %v_rows {perm = [0, 2, 1, 3]} : f32[B, 2, S, 4]
  %heads, %key, %value = onnx.Attention %q_heads, %k_heads, %v_heads, none, %past_key, %past_value {is_causal = 1} : f32[B, 6, S, 4], f32[B, 2, P + S, 4], f32[B, 2, P + S, 4]
  %rows = onnx.Transpose %heads {perm = [0, 2, 1, 3]} : f32[B, S, 6, 4]
  %a = onnx.Reshape %rows : f32[B, S, 24]
  %o = onnx.MatMul %a, %wo : f32[B, S, 16] loc("layers.0.o")
  %"/add/output_0" = onnx.Add %x, %o : f32[B, S, 16]
  %up_t = onnx.Transpose %up {perm = [1, 0]} : f32[16, 32]
  %h = onnx.MatMul %"/add/output_0", %up_t : f32[B, S, 32] loc("layers.0.up")
  %g = onnx.Tanh %h : f32[B, S, 32]
  %d = onnx.MatMul %g, %down : f32[B, S, 16] loc("layers.0.down")
  %head = onnx.Transpose %table {perm = [1, 0]} : f32[16, 24]
  %logits = onnx.MatMul %d, %head : f32[B, S, 24] loc("head")
  onnx.return %logits, %key as "present_key", %value as "present_value"
}
