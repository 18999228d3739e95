"""How each operator is written in ONNX, by family. `table.py` says what a rule gets and gives."""
