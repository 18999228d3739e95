"""What `export` does around the ONNX back end: examples, the check, the files and the report."""
