// RUN: opt-tool --pass=tp-shard %s | filecheck %s

// CHECK:     @main({{.*}}%cache: f32[2, 8, 4]
// CHECK:     onnx.ScatterElements %cache, {{.*}} {axis = 1{{.*}}} : f32[2, 8, 4]
// CHECK-NOT: all_gather
onnx.graph @main(%x: f32[S, 8], %cache: f32[4, 8, 4], %pos: i64[S, 1]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[128, 8]
  %h = onnx.MatMul %x, %up : f32[S, 16]
  %heads = onnx.Reshape %h : f32[S, 4, 4]
  %k = onnx.Transpose %heads {perm = [1, 0, 2]} : f32[4, S, 4]
  %each = onnx.Constant [0, 1, 2, 3] : i64[4, 1, 1]
  %first = onnx.Expand %each : i64[4, S, 1]
  %second = onnx.Expand %pos : i64[4, S, 1]
  %indices = onnx.Concat %first, %second {axis = -1} : i64[4, S, 2]
  %present = onnx.ScatterND %cache, %indices, %k : f32[4, 8, 4]
  %flat = onnx.Reshape %present : f32[1, 128]
  %y = onnx.MatMul %flat, %down : f32[1, 8]
  onnx.return %y, %present
}
