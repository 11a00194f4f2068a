"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%input: !onnx.tensor<f32[8, 4]>, %target: !onnx.tensor<f32[8, 2]>, %lr_scale: !onnx.tensor<f32[]>):
    %"0.weight" = "memory.variable"() {name = #onnx.value<"0.weight">, role = #onnx.value<"weight">, value = #onnx.value<dense(f32, [5, 4], [-0.00374341, 0.2682218, -0.41152257, -0.3679695, -0.19257718, 0.13407868, -0.00990659, 0.39644474, -0.044372022, 0.13230628, -0.15110654, -0.098282695, -0.47767425, -0.33114105, -0.20611155, 0.018521786, 0.1976676, 0.3000114, -0.33897054, -0.21773142])>} : () -> !onnx.tensor<f32[5, 4]> loc("module.0/t")
    %"0.bias" = "memory.variable"() {name = #onnx.value<"0.bias">, role = #onnx.value<"weight">, value = #onnx.value<dense(f32, [5], [0.18160856, 0.41519397, -0.10290009, 0.37415588, -0.08059168])>} : () -> !onnx.tensor<f32[5]> loc("module.0/t")
    %"2.weight" = "memory.variable"() {name = #onnx.value<"2.weight">, role = #onnx.value<"weight">, value = #onnx.value<dense(f32, [2, 5], [0.047321502, 0.40494126, -0.4148668, -0.28153792, -0.11321894, -0.17432384, 0.3863929, -0.28987476, -0.20586711, -0.3124415])>} : () -> !onnx.tensor<f32[2, 5]> loc("module.0/t")
    %"2.bias" = "memory.variable"() {name = #onnx.value<"2.bias">, role = #onnx.value<"weight">, value = #onnx.value<dense(f32, [2], [-0.4188428, -0.26105666])>} : () -> !onnx.tensor<f32[2]> loc("module.0/t")
    %step = "memory.variable"() {name = #onnx.value<"step">, role = #onnx.value<"optimizer">, value = #onnx.value<dense(f64, [], 0.0)>} : () -> !onnx.tensor<f64[]> loc("module.0/t")
    %"0.weight.exp_avg" = "memory.variable"() {name = #onnx.value<"0.weight.exp_avg">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[5, 4]> loc("module.0/t")
    %"0.weight.exp_avg_sq" = "memory.variable"() {name = #onnx.value<"0.weight.exp_avg_sq">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[5, 4]> loc("module.0/t")
    %"0.bias.exp_avg" = "memory.variable"() {name = #onnx.value<"0.bias.exp_avg">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[5]> loc("module.0/t")
    %"0.bias.exp_avg_sq" = "memory.variable"() {name = #onnx.value<"0.bias.exp_avg_sq">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[5]> loc("module.0/t")
    %"2.weight.exp_avg" = "memory.variable"() {name = #onnx.value<"2.weight.exp_avg">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[2, 5]> loc("module.0/t")
    %"2.weight.exp_avg_sq" = "memory.variable"() {name = #onnx.value<"2.weight.exp_avg_sq">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[2, 5]> loc("module.0/t")
    %"2.bias.exp_avg" = "memory.variable"() {name = #onnx.value<"2.bias.exp_avg">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[2]> loc("module.0/t")
    %"2.bias.exp_avg_sq" = "memory.variable"() {name = #onnx.value<"2.bias.exp_avg_sq">, role = #onnx.value<"optimizer">} : () -> !onnx.tensor<f32[2]> loc("module.0/t")
    %t = "onnx.Transpose"(%"0.weight") {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[4, 5]> loc("module.0/t")
    %0 = "onnx.MatMul"(%input, %t) : (!onnx.tensor<f32[8, 4]>, !onnx.tensor<f32[4, 5]>) -> !onnx.tensor<f32[8, 5]> loc("module.0/addmm")
    %addmm = "onnx.Add"(%0, %"0.bias") : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[8, 5]> loc("module.0/addmm")
    %tanh = "onnx.Tanh"(%addmm) : (!onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("module.1/tanh")
    %t_1 = "onnx.Transpose"(%"2.weight") {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[5, 2]> loc("module.2/t_1")
    %1 = "onnx.MatMul"(%tanh, %t_1) : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[5, 2]>) -> !onnx.tensor<f32[8, 2]> loc("module.2/addmm_1")
    %addmm_1 = "onnx.Add"(%1, %"2.bias") : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[8, 2]> loc("module.2/addmm_1")
    %2 = "onnx.Sub"(%addmm_1, %target) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[8, 2]>) -> !onnx.tensor<f32[8, 2]> loc("mse_loss")
    %3 = "onnx.Mul"(%2, %2) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[8, 2]>) -> !onnx.tensor<f32[8, 2]> loc("mse_loss")
    %4 = "onnx.Constant"() {value = #onnx.value<dense(i64, [2], [0, 1])>} : () -> !onnx.tensor<i64[2]> loc("mse_loss")
    %mse_loss = "onnx.ReduceMean"(%3, %4) {keepdims = #onnx.value<0>} : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<i64[2]>) -> !onnx.tensor<f32[]> loc("mse_loss")
    "memory.loss"(%mse_loss) : (!onnx.tensor<f32[]>) -> () loc("mse_loss")
    %ones_like = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 1.0)>} : () -> !onnx.tensor<f32[]> loc("ones_like")
    %5 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 16.0)>} : () -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %6 = "onnx.Div"(%ones_like, %5) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %7 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 2.0)>} : () -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %8 = "onnx.Mul"(%6, %7) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %mse_loss_backward = "onnx.Mul"(%2, %8) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[8, 2]> loc("mse_loss_backward")
    %t_2 = "onnx.Transpose"(%t_1) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 2]>) -> !onnx.tensor<f32[2, 5]> loc("t_2")
    %mm = "onnx.MatMul"(%mse_loss_backward, %t_2) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[8, 5]> loc("mm")
    %t_3 = "onnx.Transpose"(%mse_loss_backward) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[8, 2]>) -> !onnx.tensor<f32[2, 8]> loc("t_3")
    %mm_1 = "onnx.MatMul"(%t_3, %tanh) : (!onnx.tensor<f32[2, 8]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[2, 5]> loc("mm_1")
    %t_4 = "onnx.Transpose"(%mm_1) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[5, 2]> loc("t_4")
    %9 = "onnx.Constant"() {value = #onnx.value<dense(i64, [1], [0])>} : () -> !onnx.tensor<i64[1]> loc("sum_1")
    %sum_1 = "onnx.ReduceSum"(%mse_loss_backward, %9) {keepdims = #onnx.value<1>} : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<i64[1]>) -> !onnx.tensor<f32[1, 2]> loc("sum_1")
    %view = "onnx.Reshape"(%sum_1) : (!onnx.tensor<f32[1, 2]>) -> !onnx.tensor<f32[2]> loc("view")
    %t_5 = "onnx.Transpose"(%t_4) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 2]>) -> !onnx.tensor<f32[2, 5]> loc("t_5")
    %10 = "onnx.Mul"(%tanh, %tanh) : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("tanh_backward")
    %11 = "onnx.Sub"(%ones_like, %10) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("tanh_backward")
    %tanh_backward = "onnx.Mul"(%mm, %11) : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("tanh_backward")
    %t_6 = "onnx.Transpose"(%tanh_backward) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[5, 8]> loc("t_6")
    %mm_2 = "onnx.MatMul"(%t_6, %input) : (!onnx.tensor<f32[5, 8]>, !onnx.tensor<f32[8, 4]>) -> !onnx.tensor<f32[5, 4]> loc("mm_2")
    %t_7 = "onnx.Transpose"(%mm_2) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[4, 5]> loc("t_7")
    %sum_2 = "onnx.ReduceSum"(%tanh_backward, %9) {keepdims = #onnx.value<1>} : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<i64[1]>) -> !onnx.tensor<f32[1, 5]> loc("sum_2")
    %view_1 = "onnx.Reshape"(%sum_2) : (!onnx.tensor<f32[1, 5]>) -> !onnx.tensor<f32[5]> loc("view_1")
    %t_8 = "onnx.Transpose"(%t_7) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[4, 5]>) -> !onnx.tensor<f32[5, 4]> loc("t_8")
    %12 = "onnx.Cast"(%lr_scale) {to = #onnx.value<f64>} : (!onnx.tensor<f32[]>) -> !onnx.tensor<f64[]>
    %13 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 0.01)>} : () -> !onnx.tensor<f64[]>
    %14 = "onnx.Mul"(%12, %13) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %15 = "onnx.Mul"(%14, %13) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %16 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 1.0)>} : () -> !onnx.tensor<f64[]>
    %17 = "onnx.Sub"(%16, %15) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %18 = "onnx.Cast"(%17) {to = #onnx.value<f32>} : (!onnx.tensor<f64[]>) -> !onnx.tensor<f32[]>
    %19 = "onnx.Mul"(%"0.weight", %18) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %20 = "onnx.Add"(%step, %16) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %21 = "memory.update"(%step, %20) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %22 = "onnx.Mul"(%t_8, %t_8) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %23 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.9)>} : () -> !onnx.tensor<f32[]>
    %24 = "onnx.Mul"(%"0.weight.exp_avg", %23) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %25 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.1)>} : () -> !onnx.tensor<f32[]>
    %26 = "onnx.Mul"(%t_8, %25) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %27 = "onnx.Add"(%24, %26) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %28 = "memory.update"(%"0.weight.exp_avg", %27) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %29 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 0.9)>} : () -> !onnx.tensor<f64[]>
    %30 = "onnx.Pow"(%29, %21) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %31 = "onnx.Sub"(%16, %30) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %32 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.999)>} : () -> !onnx.tensor<f32[]>
    %33 = "onnx.Mul"(%"0.weight.exp_avg_sq", %32) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %34 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.001)>} : () -> !onnx.tensor<f32[]>
    %35 = "onnx.Mul"(%22, %34) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %36 = "onnx.Add"(%33, %35) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %37 = "memory.update"(%"0.weight.exp_avg_sq", %36) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %38 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 0.999)>} : () -> !onnx.tensor<f64[]>
    %39 = "onnx.Pow"(%38, %21) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %40 = "onnx.Sub"(%16, %39) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %41 = "onnx.Sqrt"(%37) : (!onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %42 = "onnx.Sqrt"(%40) : (!onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %43 = "onnx.Cast"(%42) {to = #onnx.value<f32>} : (!onnx.tensor<f64[]>) -> !onnx.tensor<f32[]>
    %44 = "onnx.Div"(%41, %43) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %45 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 1.0e-08)>} : () -> !onnx.tensor<f32[]>
    %46 = "onnx.Add"(%44, %45) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %47 = "onnx.Div"(%28, %46) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %48 = "onnx.Div"(%14, %31) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %49 = "onnx.Cast"(%48) {to = #onnx.value<f32>} : (!onnx.tensor<f64[]>) -> !onnx.tensor<f32[]>
    %50 = "onnx.Mul"(%47, %49) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %51 = "onnx.Sub"(%19, %50) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %52 = "memory.update"(%"0.weight", %51) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %53 = "onnx.Mul"(%"0.bias", %18) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %54 = "onnx.Mul"(%view_1, %view_1) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %55 = "onnx.Mul"(%"0.bias.exp_avg", %23) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %56 = "onnx.Mul"(%view_1, %25) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %57 = "onnx.Add"(%55, %56) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %58 = "memory.update"(%"0.bias.exp_avg", %57) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %59 = "onnx.Mul"(%"0.bias.exp_avg_sq", %32) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %60 = "onnx.Mul"(%54, %34) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %61 = "onnx.Add"(%59, %60) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %62 = "memory.update"(%"0.bias.exp_avg_sq", %61) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %63 = "onnx.Sqrt"(%62) : (!onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %64 = "onnx.Div"(%63, %43) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %65 = "onnx.Add"(%64, %45) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %66 = "onnx.Div"(%58, %65) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %67 = "onnx.Mul"(%66, %49) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %68 = "onnx.Sub"(%53, %67) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %69 = "memory.update"(%"0.bias", %68) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %70 = "onnx.Mul"(%"2.weight", %18) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %71 = "onnx.Mul"(%t_5, %t_5) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %72 = "onnx.Mul"(%"2.weight.exp_avg", %23) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %73 = "onnx.Mul"(%t_5, %25) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %74 = "onnx.Add"(%72, %73) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %75 = "memory.update"(%"2.weight.exp_avg", %74) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %76 = "onnx.Mul"(%"2.weight.exp_avg_sq", %32) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %77 = "onnx.Mul"(%71, %34) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %78 = "onnx.Add"(%76, %77) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %79 = "memory.update"(%"2.weight.exp_avg_sq", %78) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %80 = "onnx.Sqrt"(%79) : (!onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %81 = "onnx.Div"(%80, %43) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %82 = "onnx.Add"(%81, %45) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %83 = "onnx.Div"(%75, %82) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %84 = "onnx.Mul"(%83, %49) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %85 = "onnx.Sub"(%70, %84) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %86 = "memory.update"(%"2.weight", %85) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %87 = "onnx.Mul"(%"2.bias", %18) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %88 = "onnx.Mul"(%view, %view) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %89 = "onnx.Mul"(%"2.bias.exp_avg", %23) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %90 = "onnx.Mul"(%view, %25) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %91 = "onnx.Add"(%89, %90) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %92 = "memory.update"(%"2.bias.exp_avg", %91) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %93 = "onnx.Mul"(%"2.bias.exp_avg_sq", %32) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %94 = "onnx.Mul"(%88, %34) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %95 = "onnx.Add"(%93, %94) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %96 = "memory.update"(%"2.bias.exp_avg_sq", %95) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %97 = "onnx.Sqrt"(%96) : (!onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %98 = "onnx.Div"(%97, %43) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %99 = "onnx.Add"(%98, %45) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %100 = "onnx.Div"(%92, %99) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %101 = "onnx.Mul"(%100, %49) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %102 = "onnx.Sub"(%87, %101) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %103 = "memory.update"(%"2.bias", %102) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    "onnx.return"(%mse_loss) {names = #onnx.value<["loss"]>, types = #onnx.value<[f32[]]>} : (!onnx.tensor<f32[]>) -> ()
  }) {sym_name = #onnx.value<"step">} : () -> ()
}) : () -> ()
