// RUN: opt-tool --pass=ep-shard %s | filecheck %s --check-prefix=REDUCE
// RUN: opt-tool --pass='cp-shard{over=ep},ep-shard' %s | filecheck %s --check-prefix=GATHER
// RUN: opt-tool --pass='cp-shard{over=ep},ep-shard{exchange=all-to-all}' %s | filecheck %s --check-prefix=EXCHANGE

// The ranks have 3 and 2 experts. The all-reduce waits until a token's choices are summed.
// REDUCE:       experts = ["ep"]
// REDUCE:       onnx.dims {values = [ep[0, 3]]}
// REDUCE:       onnx.Constant take({{.*}} : f32[ep[3, 2], 8, 4]
// REDUCE:       tensor.routed_matmul {{.*}} : f32[2*T, 4]
// REDUCE:       %[[SUM:.*]] = onnx.ReduceSum
// REDUCE-NEXT:  collective.all_reduce %[[SUM]] {over = "ep"} : f32[T, 4]

// A token is sent once, and not once for each choice.
// GATHER:       collective.all_gather {{.*}} : f32[2*ceildiv(T, 2), 1, 8]
// GATHER:       tensor.routed_matmul {{.*}} : f32[4*ceildiv(T, 2), 4]
// GATHER:       collective.reduce_scatter {{.*}} : f32[ceildiv(T, 2), 4]

// Each rank may be sent both choices of all tokens.
// EXCHANGE:     collective.all_to_all {{.*}} : i64[4*ceildiv(T, 2)]
// EXCHANGE:     collective.all_to_all {{.*}} : f32[4*ceildiv(T, 2), 8]
// EXCHANGE:     %[[Y:.*]] = tensor.routed_matmul
// EXCHANGE:     collective.all_to_all %[[Y]]
onnx.graph @main(%x: f32[T, 8]) {
  %router = onnx.Constant random(2) : f32[8, 5]
  %scores = onnx.MatMul %x, %router : f32[T, 5]
  %k = onnx.Constant [2] : i64[1]
  %best, %chosen = onnx.TopK %scores, %k : f32[T, 2], i64[T, 2]
  %w = onnx.Constant random(1) : f32[5, 8, 4]
  %matrices = onnx.Gather %w, %chosen : f32[T, 2, 8, 4]
  %each = onnx.Einsum %x, %matrices {equation = "th,tkhn->tkn"} : f32[T, 2, 4]
  %weights = onnx.Softmax %best : f32[T, 2]
  %shares = onnx.Reshape %weights : f32[T, 2, 1]
  %terms = onnx.Mul %each, %shares : f32[T, 2, 4]
  %choices = onnx.Constant [1] : i64[1]
  %y = onnx.ReduceSum %terms, %choices {keepdims = 0} : f32[T, 4]
  onnx.return %y
}
