"""ONNX models as such: read, index, infer, cut, write nodes, and save."""
