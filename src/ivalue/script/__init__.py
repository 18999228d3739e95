"""The front end for TorchScript archives: their source as graphs, and their objects as modules.

`loading` and `saving` handle the archive. `syntax` and `declarations` read its source, `lowering`
turns one function into a graph, and `code` offers all that to the runtime.
"""
