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
    %0 = "onnx.Constant"() {value = #onnx.value<dense(i64, [2], [0, 1])>} : () -> !onnx.tensor<i64[2]> loc("mse_loss")
    %ones_like = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 1.0)>} : () -> !onnx.tensor<f32[]> loc("ones_like")
    %1 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 16.0)>} : () -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %2 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 2.0)>} : () -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %3 = "onnx.Constant"() {value = #onnx.value<dense(i64, [1], [0])>} : () -> !onnx.tensor<i64[1]> loc("sum_1")
    %4 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 0.01)>} : () -> !onnx.tensor<f64[]>
    %5 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 1.0)>} : () -> !onnx.tensor<f64[]>
    %6 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.9)>} : () -> !onnx.tensor<f32[]>
    %7 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.1)>} : () -> !onnx.tensor<f32[]>
    %8 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 0.9)>} : () -> !onnx.tensor<f64[]>
    %9 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.999)>} : () -> !onnx.tensor<f32[]>
    %10 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 0.001)>} : () -> !onnx.tensor<f32[]>
    %11 = "onnx.Constant"() {value = #onnx.value<dense(f64, [], 0.999)>} : () -> !onnx.tensor<f64[]>
    %12 = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 1.0e-08)>} : () -> !onnx.tensor<f32[]>
    "memory.phase"() {index = #onnx.value<0>} : () -> ()
    %t = "onnx.Transpose"(%"0.weight") {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[4, 5]> loc("module.0/t")
    %13 = "onnx.MatMul"(%input, %t) : (!onnx.tensor<f32[8, 4]>, !onnx.tensor<f32[4, 5]>) -> !onnx.tensor<f32[8, 5]> loc("module.0/addmm")
    "memory.phase"() {index = #onnx.value<1>} : () -> ()
    %addmm = "onnx.Add"(%13, %"0.bias") : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[8, 5]> loc("module.0/addmm")
    %tanh = "onnx.Tanh"(%addmm) : (!onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("module.1/tanh")
    %t_1 = "onnx.Transpose"(%"2.weight") {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[5, 2]> loc("module.2/t_1")
    %14 = "onnx.MatMul"(%tanh, %t_1) : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[5, 2]>) -> !onnx.tensor<f32[8, 2]> loc("module.2/addmm_1")
    %addmm_1 = "onnx.Add"(%14, %"2.bias") : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[8, 2]> loc("module.2/addmm_1")
    %15 = "onnx.Sub"(%addmm_1, %target) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[8, 2]>) -> !onnx.tensor<f32[8, 2]> loc("mse_loss")
    %16 = "onnx.Mul"(%15, %15) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[8, 2]>) -> !onnx.tensor<f32[8, 2]> loc("mse_loss")
    %mse_loss = "onnx.ReduceMean"(%16, %0) {keepdims = #onnx.value<0>} : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<i64[2]>) -> !onnx.tensor<f32[]> loc("mse_loss")
    %17 = "onnx.Div"(%ones_like, %1) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %18 = "onnx.Mul"(%17, %2) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[]> loc("mse_loss_backward")
    %mse_loss_backward = "onnx.Mul"(%15, %18) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[8, 2]> loc("mse_loss_backward")
    %t_2 = "onnx.Transpose"(%t_1) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 2]>) -> !onnx.tensor<f32[2, 5]> loc("t_2")
    %mm = "onnx.MatMul"(%mse_loss_backward, %t_2) : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[8, 5]> loc("mm")
    %t_3 = "onnx.Transpose"(%mse_loss_backward) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[8, 2]>) -> !onnx.tensor<f32[2, 8]> loc("t_3")
    %mm_1 = "onnx.MatMul"(%t_3, %tanh) : (!onnx.tensor<f32[2, 8]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[2, 5]> loc("mm_1")
    %sum_1 = "onnx.ReduceSum"(%mse_loss_backward, %3) {keepdims = #onnx.value<1>} : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<i64[1]>) -> !onnx.tensor<f32[1, 2]> loc("sum_1")
    %19 = "onnx.Mul"(%tanh, %tanh) : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("tanh_backward")
    %20 = "onnx.Sub"(%ones_like, %19) : (!onnx.tensor<f32[]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("tanh_backward")
    %tanh_backward = "onnx.Mul"(%mm, %20) : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[8, 5]> loc("tanh_backward")
    %t_6 = "onnx.Transpose"(%tanh_backward) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[8, 5]>) -> !onnx.tensor<f32[5, 8]> loc("t_6")
    %sum_2 = "onnx.ReduceSum"(%tanh_backward, %3) {keepdims = #onnx.value<1>} : (!onnx.tensor<f32[8, 5]>, !onnx.tensor<i64[1]>) -> !onnx.tensor<f32[1, 5]> loc("sum_2")
    %21 = "onnx.Add"(%step, %5) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %22 = "memory.update"(%step, %21) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %view_1 = "onnx.Reshape"(%sum_2) : (!onnx.tensor<f32[1, 5]>) -> !onnx.tensor<f32[5]> loc("view_1")
    %23 = "onnx.Mul"(%"0.bias.exp_avg", %6) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %24 = "onnx.Mul"(%view_1, %7) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %25 = "onnx.Add"(%23, %24) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %26 = "memory.update"(%"0.bias.exp_avg", %25) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %27 = "onnx.Mul"(%view_1, %view_1) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %28 = "onnx.Mul"(%"0.bias.exp_avg_sq", %9) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %29 = "onnx.Mul"(%27, %10) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %30 = "onnx.Add"(%28, %29) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %31 = "memory.update"(%"0.bias.exp_avg_sq", %30) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %32 = "onnx.Cast"(%lr_scale) {to = #onnx.value<f64>} : (!onnx.tensor<f32[]>) -> !onnx.tensor<f64[]>
    %33 = "onnx.Mul"(%32, %4) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %34 = "onnx.Mul"(%33, %4) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %35 = "onnx.Sub"(%5, %34) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %36 = "onnx.Cast"(%35) {to = #onnx.value<f32>} : (!onnx.tensor<f64[]>) -> !onnx.tensor<f32[]>
    %37 = "onnx.Pow"(%8, %22) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %38 = "onnx.Sub"(%5, %37) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %39 = "onnx.Pow"(%11, %22) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %40 = "onnx.Sub"(%5, %39) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %41 = "onnx.Sqrt"(%40) : (!onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %42 = "onnx.Cast"(%41) {to = #onnx.value<f32>} : (!onnx.tensor<f64[]>) -> !onnx.tensor<f32[]>
    %43 = "onnx.Div"(%33, %38) : (!onnx.tensor<f64[]>, !onnx.tensor<f64[]>) -> !onnx.tensor<f64[]>
    %44 = "onnx.Cast"(%43) {to = #onnx.value<f32>} : (!onnx.tensor<f64[]>) -> !onnx.tensor<f32[]>
    %45 = "onnx.Mul"(%"0.bias", %36) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %46 = "onnx.Sqrt"(%31) : (!onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %47 = "onnx.Div"(%46, %42) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %48 = "onnx.Add"(%47, %12) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %49 = "onnx.Div"(%26, %48) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %50 = "onnx.Mul"(%49, %44) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5]>
    %51 = "onnx.Sub"(%45, %50) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %52 = "memory.update"(%"0.bias", %51) : (!onnx.tensor<f32[5]>, !onnx.tensor<f32[5]>) -> !onnx.tensor<f32[5]>
    %t_4 = "onnx.Transpose"(%mm_1) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[5, 2]> loc("t_4")
    %t_5 = "onnx.Transpose"(%t_4) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 2]>) -> !onnx.tensor<f32[2, 5]> loc("t_5")
    %53 = "onnx.Mul"(%"2.weight.exp_avg", %6) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %54 = "onnx.Mul"(%t_5, %7) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %55 = "onnx.Add"(%53, %54) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %56 = "memory.update"(%"2.weight.exp_avg", %55) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %57 = "onnx.Mul"(%t_5, %t_5) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %58 = "onnx.Mul"(%"2.weight.exp_avg_sq", %9) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %59 = "onnx.Mul"(%57, %10) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %60 = "onnx.Add"(%58, %59) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %61 = "memory.update"(%"2.weight.exp_avg_sq", %60) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %62 = "onnx.Mul"(%"2.weight", %36) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %63 = "onnx.Sqrt"(%61) : (!onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %64 = "onnx.Div"(%63, %42) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %65 = "onnx.Add"(%64, %12) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %66 = "onnx.Div"(%56, %65) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %67 = "onnx.Mul"(%66, %44) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 5]>
    %68 = "onnx.Sub"(%62, %67) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %69 = "memory.update"(%"2.weight", %68) : (!onnx.tensor<f32[2, 5]>, !onnx.tensor<f32[2, 5]>) -> !onnx.tensor<f32[2, 5]>
    %view = "onnx.Reshape"(%sum_1) : (!onnx.tensor<f32[1, 2]>) -> !onnx.tensor<f32[2]> loc("view")
    %70 = "onnx.Mul"(%"2.bias.exp_avg", %6) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %71 = "onnx.Mul"(%view, %7) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %72 = "onnx.Add"(%70, %71) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %73 = "memory.update"(%"2.bias.exp_avg", %72) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %74 = "onnx.Mul"(%view, %view) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %75 = "onnx.Mul"(%"2.bias.exp_avg_sq", %9) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %76 = "onnx.Mul"(%74, %10) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %77 = "onnx.Add"(%75, %76) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %78 = "memory.update"(%"2.bias.exp_avg_sq", %77) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %79 = "onnx.Mul"(%"2.bias", %36) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %80 = "onnx.Sqrt"(%78) : (!onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %81 = "onnx.Div"(%80, %42) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %82 = "onnx.Add"(%81, %12) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %83 = "onnx.Div"(%73, %82) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %84 = "onnx.Mul"(%83, %44) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2]>
    %85 = "onnx.Sub"(%79, %84) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    %86 = "memory.update"(%"2.bias", %85) : (!onnx.tensor<f32[2]>, !onnx.tensor<f32[2]>) -> !onnx.tensor<f32[2]>
    "memory.phase"() {index = #onnx.value<2>} : () -> ()
    %mm_2 = "onnx.MatMul"(%t_6, %input) : (!onnx.tensor<f32[5, 8]>, !onnx.tensor<f32[8, 4]>) -> !onnx.tensor<f32[5, 4]> loc("mm_2")
    %t_7 = "onnx.Transpose"(%mm_2) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[4, 5]> loc("t_7")
    %t_8 = "onnx.Transpose"(%t_7) {perm = #onnx.value<[1, 0]>} : (!onnx.tensor<f32[4, 5]>) -> !onnx.tensor<f32[5, 4]> loc("t_8")
    %87 = "onnx.Mul"(%"0.weight.exp_avg", %6) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %88 = "onnx.Mul"(%t_8, %7) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %89 = "onnx.Add"(%87, %88) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %90 = "memory.update"(%"0.weight.exp_avg", %89) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %91 = "onnx.Mul"(%t_8, %t_8) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %92 = "onnx.Mul"(%"0.weight.exp_avg_sq", %9) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %93 = "onnx.Mul"(%91, %10) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %94 = "onnx.Add"(%92, %93) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %95 = "memory.update"(%"0.weight.exp_avg_sq", %94) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %96 = "onnx.Mul"(%"0.weight", %36) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %97 = "onnx.Sqrt"(%95) : (!onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %98 = "onnx.Div"(%97, %42) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %99 = "onnx.Add"(%98, %12) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %100 = "onnx.Div"(%90, %99) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %101 = "onnx.Mul"(%100, %44) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[5, 4]>
    %102 = "onnx.Sub"(%96, %101) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    %103 = "memory.update"(%"0.weight", %102) : (!onnx.tensor<f32[5, 4]>, !onnx.tensor<f32[5, 4]>) -> !onnx.tensor<f32[5, 4]>
    "onnx.return"(%mse_loss) {names = #onnx.value<["loss"]>, types = #onnx.value<[f32[]]>} : (!onnx.tensor<f32[]>) -> ()
  }) {sym_name = #onnx.value<"step">, memory = #onnx.value<{peak = 1444, activations = 904, weights = 452, resident = 452, moved = 0, shapes = {}}>} : () -> ()
}) : () -> ()
