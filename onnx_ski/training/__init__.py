"""One objective written as an ONNX graph, one loop, and two engines that run it."""
