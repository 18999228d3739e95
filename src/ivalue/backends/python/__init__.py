"""Generate Python that runs a graph or a program on NumPy kernels or on torch.

`codegen` writes the function, from a template for each node (`node_templates`). `plain` does so for
one graph at a time. `programs` takes a specialised program: it renders the `guards`, and picks the
quickest call for each operator (`kernel_calls`, `subscripts`, `buffer_reuse`).
"""
