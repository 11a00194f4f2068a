"""The tensor dialect: ONNX's ops, and fused ops of our own."""
