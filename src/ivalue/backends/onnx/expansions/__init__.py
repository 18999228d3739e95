"""Decompositions that only ONNX needs, for tensors and operators that it lacks."""
