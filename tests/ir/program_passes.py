"""Run a flat program before and after each pass. To test a new pass, add it to `PASSES`."""

import re

import ivalue
from ivalue.passes.batch_norms import fold_batch_norms
from ivalue.passes.constant_folding import fold_constants
from ivalue.passes.dead_code import remove_dead_code
from ivalue.passes.decompose.rewriting import decompose_program
from ivalue.passes.functionalize.rewriting import functionalize
from ivalue.runtime.programs import arguments_of, compile_program, program_of

# In order. Each edits a Program in place.
PASSES = {
    "fold_constants": lambda program: fold_constants(program.graph),
    "fold_batch_norms": fold_batch_norms,
    "functionalize": functionalize,
    "decompose": decompose_program,
    "remove_dead_code": lambda program: remove_dead_code(program.graph),
}


def after_each_pass(program, skipped=()):
    """Yield the program as it is, and then after each pass, verified, with the name of the step."""
    for name, apply in {"specialize": lambda program: None, **PASSES}.items():
        if name in skipped:
            continue
        try:
            apply(program)
        except ivalue.GraphError as error:
            if not re.search("cannot tell|may share its memory", str(error)):
                raise
            return  # a pass may refuse where aliasing is not known
        program.verify()
        yield name, program


def check_passes(method, make_calls, expected, observe=lambda module: None, **tolerance):
    """Make the calls in turn on a fork of the method's module, after each pass.

    `expected` has, for each call, its result, its arguments afterwards and what `observe` gives.
    """
    for name, program in after_each_pass(program_of(method, make_calls())):
        run, module = compile_program(program), method.owner.fork()
        for number, (call, wanted) in enumerate(zip(make_calls(), expected, strict=True)):
            result = run(*arguments_of(module.get_method(method.name), call))
            differences = ivalue.diff((result, call, observe(module)), wanted, **tolerance)
            assert differences == [], f"after {name}, call {number}"
