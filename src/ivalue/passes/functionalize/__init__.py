"""Replace every write to a tensor by operators that make new tensors.

`aliasing` says which tensors share elements, and `tracker` keeps each one's current value. `writes`
computes what an operator would store, and `views` puts that back into the base of a view.
`rewriting` builds the graph again from these, with `control_flow` for its branches and loops.
"""
