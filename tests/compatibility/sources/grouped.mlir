onnx.graph @grouped(%x: f32[8, 4], %n: u8[8, 4]) {
  %w = onnx.Constant random(1) : f32[3, 4, 2]
  %bias = onnx.Constant random(2) : f32[3, 2]
  %h = tensor.grouped_matmul %x, %w {sizes = [3, 0, 5]} : f32[8, 2]
  %y = tensor.grouped_bias %h, %bias {sizes = [3, 0, 5]} : f32[8, 2]
  %codes = onnx.Constant random(3) : u8[2, 4, 2]
  %zero = onnx.Constant 2 : u8[]
  %zeros = onnx.Constant [1, 3] : u8[2, 1]
  %plain = tensor.grouped_matmul_integer %n, %codes {sizes = [3, 5]} : i32[8, 2]
  %second = tensor.grouped_matmul_integer %n, %codes, none, %zeros {sizes = [3, 5]} : i32[8, 2]
  %both = tensor.grouped_matmul_integer %n, %codes, %zero, %zeros {sizes = [3, 5]} : i32[8, 2]
  onnx.return %y, %plain, %second, %both
}
