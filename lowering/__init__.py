"""Writers that turn the IR into one ONNX model per rank and a plan."""
