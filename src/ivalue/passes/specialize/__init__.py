"""Specialise a graph, with all that it calls, on the weights, options and shapes of a call.

`evaluator` walks the model with what is known of each value (`terms`) and leaves one flat graph of
what remains to be done (`residual`). Whatever it takes from the call at hand becomes a check at
the start of that graph (`assumptions`). `lowering` then picks the quickest call for each operator,
and `variants` keeps the functions that result and chooses among them.
"""
