"""A program without writes gives what torch gives with them, or is refused with its lines."""

import numpy as np
import pytest
import torch

import ivalue
from ivalue import ir
from ivalue.passes.functionalize.rewriting import functionalize
from ivalue.passes.node_effects import info_of
from ivalue.runtime.programs import program_of_graph
from ivalue.types.model import TensorType
from tests.ir import random_views
from tests.passes.program_passes import compile_program


def program_of(function, arguments):
    """The sizes are fixed, and `n` is an input."""
    x, y, n = arguments
    calls = [[x.numpy(), y.numpy(), it] for it in (n, n + 1)]
    return program_of_graph(ir.parse(str(function.graph)), calls)


def check(text, counts=(0, 1, 3), by_value=False):
    function = torch.jit.CompilationUnit(text).f

    def arguments(n):
        x, y, _ = random_views.arguments(2, n)
        return x, y.contiguous() if by_value else y, n

    program = program_of(function, arguments(0))
    functionalize(program, by_value=by_value)
    program.verify()
    for node in program.graph.walk():
        writes = info.writes if (info := info_of(node)) else ()
        assert not any(isinstance(node.input(at).type, TensorType) for at in writes), node
    run = compile_program(program)
    for n in counts:
        with torch.jit.optimized_execution(False):
            expected = function(*(written := arguments(n)))
        given = [it.numpy() for it in arguments(n)[:2]]
        assert ivalue.diff(run(*given, n), expected, rtol=1e-5) == [], text
        # Only the `updated` outputs, which the back end stores, can have changed an argument.
        assert (
            ivalue.diff(given, list((arguments(n) if by_value else written)[:2]), rtol=1e-5) == []
        ), text


def function_of(lines):
    return random_views.HEADER + "".join(f"    {line}\n" for line in lines.split("; "))


@pytest.mark.parametrize(
    "lines",
    [
        "x.add_(y); return x * 2",
        "a = x * 2; b = a[0]; a += 1; b[1:] = 7.; return a, b",
        "a = x.clone(); a.t()[1].mul_(y[:, 0]); return a",
        "a = x.long(); a.copy_(y * 1.5); a.eq_(1); return a",
        "a = x * 1; a.permute(1, 0)[None].permute(2, 0, 1)[0].zero_(); return a",
        "a = x * 1; b, c = a.chunk(2, 1); b.neg_(); c.add_(b[:, :1]); return a, b, c",
        "a = torch.zeros(2, 3); a.reshape(-1)[::2] = 1.; a.flatten().mul_(3); return a",
        "a = torch.zeros(3, 3); a.fill_diagonal_(2); a.diagonal(1).add_(1); return a",
        "a = x * 1; a.unfold(1, 1, 2).fill_(9); a.narrow(1, -2, 1).neg_(); return a",
        "a = x * 1j; a.real.add_(y); torch.view_as_real(a)[0].mul_(2); return a",
        "a = x * 1; b = a[0]; a.unsqueeze_(0); a.transpose_(1, 2); a += 1; return a, b",
        "a = torch.ones(2, 3); b = a.t().contiguous(); b += 1; return a, b",
        "a = torch.ones(2, 1, 3); b = a.permute(2, 1, 0).contiguous(); a += 1; return a, b",
        "a = x[:1] * 1; b = a.expand(2, -1).contiguous(); b[0] = 1.; return a, b",
        "a = torch.empty(0); torch.add(x, y, out=a); return a",
        "a = x.double(); a += 1; b = x.float(); b += 2; return a, x",
        "a = torch.dropout(x, 0.5, False); a.relu_().sub_(1); return x",
        "a = x * 1; b = a[1]; if n > 1:;     b.add_(5); return a",
        "a = x * 1; if n > 0:;     a += 1; else:;     a -= 1; a[0] = 2.; return a",
        "a = x * 1; if n > 0:;     a = a * 2; a.relu_(); return a",
        "a = torch.zeros(4, 3); for i in range(n):;     a[i] = x[0] * i; return a",
        "for i in range(n):;     x += y;     y[0] += x[1]; return x * y",
        "a = x * 1; for i in range(n):;     a = a * 2;     a.add_(y); return a",
        "a = x * 1; for i in range(n):;     for j in range(2):;         a[j] += i; return a",
        "kept = [y * 1]; h = x; for i in range(n):;     h = h * 2;     h.sub_(1);"
        "     kept.append(h); return torch.stack(kept)",
        "a = x * 1; kept = [a, y]; a += 1; return kept[n % 2]",
        "s = [1, 2, 3]; a = x * 1; b = a.view(s); s.append(4); a += 1; return b",
        "m, v = x[0] * 1, y[0] + 1;"
        " a = torch.batch_norm(x, None, None, m, v, True, 0.1, 1e-5, False); return a, m, v",
    ],
)
def test_writes_become_new_tensors(lines):
    check(function_of(lines))


def test_arguments_that_come_by_value_are_contiguous():
    check(function_of("x.reshape(-1)[0] = 9.; return x"), by_value=True)


@pytest.mark.parametrize(
    "lines",
    [
        "x.reshape(-1)[0] = 9.; return x",
        "a = (x * 1).t(); b = a.contiguous(); a += 1; return b",
        "a, b = x * 1, y * 1; c = a if n > 0 else b; c += 1; return a",
        "a = x * 1; kept = [a]; for i in range(n):;     kept.append(y); a += 1; return kept[n]",
        "a = x * 1; a.contiguous().unsqueeze_(0); return a",
        "a = x * 1; b = a; for i in range(n):;     b += 1;     b = b * 2; return a",
        "kept = [y * 1]; h = x * 1; for i in range(n):;     h += 1;     h = h * 2;"
        "     kept.append(h); return torch.stack(kept)",
        "a, b = x * 1, y * 1; for i in range(n):;     a += 1;     a = b * 2;     b = a; return b",
        "a = x * 1; if n > 0:;     a.unsqueeze_(0); return a",
        "a = torch.ones(1, 3); b = a.transpose(0, -1).contiguous(); b += 1; return a",
        "a = x * 1; a.resize_(7); return a",
        "x.unsqueeze_(0); return x",
    ],
)
def test_aliasing_that_is_not_known_is_refused(lines):
    with pytest.raises(
        (ivalue.GraphError, ivalue.ScriptError), match=r"cannot (tell|follow)|shape"
    ):
        check(function_of(lines))


def test_a_refusal_shows_the_line_of_the_write():
    function = torch.jit.CompilationUnit(function_of("x.reshape(-1).neg_(); return x")).f
    program = program_of(function, random_views.arguments(2, 2))
    program.graph.find_all("aten::neg_")[0].location = ir.SourceLine("model.py", 7, "flat.neg_()")
    with pytest.raises(ivalue.GraphError, match=r'"model.py", line 7\n  flat.neg_\(\)'):
        functionalize(program)


def test_random_views_keep_their_results():
    refused = 0
    for seed in range(100):
        try:
            with np.errstate(all="ignore"):
                check(random_views.source(seed), counts=[2])
        except ivalue.GraphError as error:
            assert "cannot tell whether" in str(error)
            refused += 1
    assert refused < 35
