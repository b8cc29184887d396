"""Reading an ONNX model and translating it into a Graph."""
