"""Replace every write to a tensor by operators that make new tensors.

`memory` says which tensors share elements, and `tracker` keeps the current value of each. `writes`
computes what an operator would store, and `views` puts that back into the base of a view.
`rewriting` builds the graph again from these, with `control_flow` for its branches and loops.
"""
