"""TorchScript archives: their source as graphs, and their objects as `ScriptModule`.

`loading` and `saving` handle the archive. `syntax` and `definitions` read its source, and
`lowering` turns one function into a graph. `runtime` compiles graphs as calls need them, `effects`
tells weights from state, and `trees` keeps the attributes of a module ready to run.
"""
