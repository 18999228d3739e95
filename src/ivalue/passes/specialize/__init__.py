"""Specialise a graph, with all that it calls, on the weights, options and shapes of a call.

`evaluator` walks the model with what is known of each value (`terms`) and leaves one graph of what
remains to be done (`residual`). Whatever it takes from the call at hand gets a guard
(`assumptions`). `specializer` makes a Program of the two.

The evaluator has its own inlining and folding, beside `ir.inline` and `ir.fold_constants`: it must
pick a branch before it opens the calls in it, and may share the tensors that it computes.
"""
