"""Run a flat program before and after each pass. To test a new pass, add it to `PASSES`."""

import re
from dataclasses import replace

import ivalue
from ivalue.backends.python.failures import explained
from ivalue.backends.python.plain import PlainCode
from ivalue.backends.python.programs import MISS, compile_consuming
from ivalue.calls.quiet import quietly
from ivalue.ir import Graph, Linker
from ivalue.ir.program import Program
from ivalue.passes.annotations import Annotations
from ivalue.passes.batch_norms import fold_some
from ivalue.passes.constant_folding import fold_constants
from ivalue.passes.dead_code import remove_dead_code
from ivalue.passes.decompose.rewriting import decompose
from ivalue.passes.functionalize.rewriting import functionalize
from ivalue.passes.stride_dependence import can_tell_strides
from ivalue.runtime.programs import arguments_of, program_of_graph


def program_of(method, calls, sizes=None):
    """Return the flat program of a method, from the positional arguments of some examples."""
    examples, linker = [arguments_of(method, call) for call in calls], method.owner._code.linker
    return program_of_graph(linker.graph(method._function), examples, sizes, linker)


def copy_of(program):
    return replace(program, graph=program.graph.clone())


def _compiled(program, linker=None):
    code, program = PlainCode(linker or Linker(), "numpy"), copy_of(program)
    code.note_nodes(list(program.graph.walk()))
    notes = Annotations.of(program.graph)
    if can_tell_strides(program, notes, assigns=True):
        notes = Annotations.of(program.graph, keeps_strides=True)
    return compile_consuming(program, notes, code)


def _failed_guard(program, arguments):
    for count, guard in enumerate(program.guards, 1):
        guards_alone = Program(Graph(), program.parameters, [], program.guards[:count])
        if _compiled(guards_alone)(*arguments) is MISS:
            expected = getattr(guard.expected, "schema_str", guard.check.name)
            return f"expected {expected} for {guard.path and program.name_of(guard.path)}"
    return "the state has a form that the program does not know"


def compile_program(program, linker=None):
    """Return a function of a program's arguments on NumPy. A failed guard raises BindError."""
    run = _compiled(program, linker)

    def compiled(*arguments):
        was_enabled = ivalue.ops.aten.is_grad_enabled()
        try:
            result = quietly(run, *arguments)
        except Exception as error:
            ivalue.ops.aten.set_grad_enabled(was_enabled)
            raise explained(error) from error
        if result is MISS:
            raise ivalue.BindError(_failed_guard(program, arguments))
        return result

    return compiled


def _decompose(program):
    program.graph = decompose(program.graph).graph


# In order. Each edits a Program in place.
PASSES = {
    "fold_constants": lambda program: fold_constants(program.graph),
    "fold_batch_norms": lambda program: fold_some(Annotations.of(program.graph), None),
    "functionalize": functionalize,
    "decompose": _decompose,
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
