"""Specialise a method into a flat, typed program, for back ends that know only tensors and numbers.

This extends the evaluator of `specialize`. It follows types where that follows layouts, and keeps
attributes and the items of containers in a `store` of its own instead of leaving them to the run.
Branches, loops and successive calls pass on what changed in them as single values (`merging`,
`control_flow`). `inputs` reads arguments, weights and state, and `flattening` drives it all.
"""
