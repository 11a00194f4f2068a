onnx.graph @attention(%q: f32[1, 2, 4, 4], %k: f32[1, 2, 4, 4], %v: f32[1, 2, 4, 4]) attributes {devices = [3, 1], divided = ["cp"], mesh = {cp = 2}} {
  %0 = collective.slice %q {axis = 2, over = "cp"} : f32[1, 2, 2, 4]
  %y = onnx.Attention %0, %k, %v {scale = 1.0} : f32[1, 2, 2, 4]
  %1 = collective.all_gather %y {axis = 2, over = "cp"} : f32[1, 2, 4, 4]
  onnx.return %1 as "y"
}
