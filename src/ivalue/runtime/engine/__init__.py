"""Run a module's methods on ONNX Runtime.

`settings` is what a loaded module holds. `dispatcher` keeps the variants of one method, `history`
decides what the next one leaves open, and `variant_builder` turns a flat program into one.
"""
