// RUN: opt-tool --pass=tp-shard %s | filecheck %s

// CHECK-LABEL: @choices_are_summed_before_the_all_reduce
// CHECK:       %[[MIXED:.*]] = onnx.ReduceSum
// CHECK-NEXT:  collective.all_reduce %[[MIXED]] {over = "tp"} : f32[T, 8]
// CHECK-NOT:   collective.
onnx.graph @choices_are_summed_before_the_all_reduce(
    %x: f32[2*T, 8], %scores: f32[T, 3]) {
  %k = onnx.Constant [2] : i64[1]
  %all = onnx.Softmax %scores : f32[T, 3]
  %best, %chosen = onnx.TopK %all, %k : f32[T, 2], i64[T, 2]
  %experts = onnx.Reshape %chosen : i64[2*T]
  %up = onnx.Constant random(1) : f32[3, 8, 32]
  %h = tensor.routed_matmul %x, %up, %experts : f32[2*T, 32]
  %down = onnx.Constant random(2) : f32[3, 32, 8]
  %products = tensor.routed_matmul %h, %down, %experts : f32[2*T, 8]
  %table = onnx.Constant random(3) : f32[3, 8]
  %biases = onnx.Gather %table, %experts : f32[2*T, 8]
  %rows = onnx.Add %products, %biases : f32[2*T, 8]
  %choices = onnx.Reshape %rows : f32[T, 2, 8]
  %shares = onnx.Reshape %best : f32[T, 2, 1]
  %terms = onnx.Mul %choices, %shares : f32[T, 2, 8]
  %axis = onnx.Constant [1] : i64[1]
  %y = onnx.ReduceSum %terms, %axis {keepdims = 0} : f32[T, 8]
  onnx.return %y
}
