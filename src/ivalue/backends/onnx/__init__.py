"""Write a flat program as an ONNX model. docs/architecture.md describes the steps."""
