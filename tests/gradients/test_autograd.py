"""What a model may do with autograd gives torch's result, or a message that says why not."""

import re
import textwrap

import numpy as np
import pytest
import torch

import ivalue
from ivalue.passes.differentiate import table
from ivalue.runtime.programs import arguments_of
from ivalue.tensors.tensor_record import UNDEFINED
from tests.passes.program_passes import compile_program, program_of
from tests.script.oracle import archive_of, assert_same, converted, torch_load

START = """
def gradient(self, y: Tensor, x: Tensor) -> Tensor:
    found = torch.autograd.grad([y.sum()], [x], create_graph=True)[0]
    assert found is not None
    return found

def forward(self, x: Tensor, n: int):
"""
PROGRAMS = {
    "only what follows the mark counts": """
        early = x * 3
        x.requires_grad_()
        return self.gradient(early * x, x)""",
    "an intermediate and its equal twin": """
        x.requires_grad_()
        a, b = x * 2, x * 2
        same = a.clone()
        y = a.sin() * b + same.cos() + a.view(a.shape)
        return self.gradient(y, a), self.gradient(y, same), self.gradient(y, x)""",
    "a cast that does nothing is the same tensor": """
        x.requires_grad_()
        same = x.to(torch.float64)
        return self.gradient(x.exp() + same * 2, same)""",
    "several outputs with their weights": """
        x.requires_grad_()
        w = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        weights: List[Optional[Tensor]] = [x.detach().cos(), None]
        return torch.autograd.grad([x * x * (w + 1), (x * w).sum()], [x, w], weights)""",
    "a weight": """
        return self.gradient(x * (self.weight * 2).exp(), self.weight)""",
    "an unused input": """
        other = x.detach().clone().requires_grad_()
        found = torch.autograd.grad([x.requires_grad_().sum()], [other, x], allow_unused=True)
        return found[0] is None, found""",
    "backward adds up": """
        x.requires_grad_()
        (x * x).sum().backward()
        x.sin().backward(x.detach())
        return x.grad""",
    "detach and no_grad": """
        x.requires_grad_()
        with torch.no_grad():
            scale = x.exp()
            was_on = torch.is_grad_enabled()
        y = x * scale * x.detach() + x.data * x
        return self.gradient(y, x), was_on, y.requires_grad, scale.requires_grad""",
    "a gradient without its graph is a constant": """
        first = torch.autograd.grad([(x.requires_grad_() ** 3).sum()], [x])[0]
        assert first is not None
        return self.gradient(first * x, x)""",
    "third derivatives": """
        y = x.requires_grad_().tanh().cumsum(0).square()
        return self.gradient(self.gradient(self.gradient(y, x) ** 2, x), x)""",
    "writes through views": """
        y = x.requires_grad_() * 1
        y[:, 0] *= x[:, 1].sin()
        y[y > 0.5] = 0.25
        y.t()[2].add_(x[:, 0])
        return self.gradient(y.square(), x)""",
    "kinks": """
        z = x.requires_grad_() - x.detach()
        ties = z.abs() + z.relu() + z.maximum(z * 0) + z.max() + z.amin(1, True)
        at_zero = z.norm(2, 1, True) + z.max(1, True)[0] + torch.where(z > 0, z, z * 2)
        masked = torch.where(z > 0, z.sqrt(), z)
        return [self.gradient(y, x) for y in [ties + at_zero, z.sqrt(), masked]]""",
    "clamp at its bounds": """
        z = x.requires_grad_() - x.detach()
        return [self.gradient(y, x) for y in [z.clamp(0, 1), z.clamp(-1, 0)]]""",
    "branches on data, twice differentiated": """
        y = x.requires_grad_().sin()
        if bool(x[0, 0] > 0):
            rows = y[x[:, 1] > 0].exp()
            if bool(x[0, 1] > 0):
                rows = rows * rows.sum() * x[0]
            y = y * rows.sum(0)
        else:
            y = y.tanh() + x
        first = self.gradient(y, x)
        return first, self.gradient(first * first, x)""",
    "a gradient inside a branch": """
        y = x.requires_grad_().exp()
        return self.gradient(y * x, x) if bool(x.sum() > 0) else y""",
    "branches of different ranks": """
        y = x.requires_grad_().exp()
        y = y.sum(0) if bool(x.sum() > 0) else y[None]
        return self.gradient(y.softmax(-1) * y, x)""",
    "a target that a branch picks": """
        y = x.requires_grad_().exp()
        picked = y if bool(x.sum() > 0) else y * 2
        return self.gradient(picked * y, picked)""",
    "squeezing what the data selects": """
        rows = (x[:, 0] > 0.8).nonzero().squeeze()
        y = x.requires_grad_()[rows].square()
        return y, self.gradient(y, x)""",
    "a loop of any length": """
        scale = x.requires_grad_().cos()
        y, total = x, x.sum(0)
        for turn in range(n):
            y = (y * scale + turn).sin()
            if bool(y.sum() > 1):
                total = total * y.mean(0)
        return self.gradient(y + total, x)""",
    "nested loops that end on data, twice differentiated": """
        y = x.requires_grad_() * 1
        while bool(y.abs().sum() < 40):
            for _ in range(int(x.abs().max()) + 1):
                y = y * 1.5 + x.sin()
        first = self.gradient(y.square(), x)
        return first, self.gradient(first.square(), x)""",
    "a loop that grows a tensor": """
        y = x.requires_grad_()[:1]
        for turn in range(len(x)):
            y = torch.cat([y, y[-1:].tanh() * x[turn]])
        return self.gradient(y, x)""",
    "a list that a loop fills": """
        rows: List[Tensor] = []
        for turn in range(len(x.requires_grad_())):
            rows.append(x[turn].exp() * turn)
        return self.gradient(torch.stack(rows), x)""",
    "steps of descent": """
        y = x.clone()
        for _ in range(n):
            y = y.detach().requires_grad_()
            y = y - 0.1 * self.gradient(y.sin() * x, y)
        return y""",
    "a leaf that is updated in place": """
        y = x.clone().requires_grad_()
        for _ in range(3):
            step = self.gradient(y.sin(), y)
            with torch.no_grad():
                y -= step
        return y""",
    "a call that reaches no gradient": """
        return self.gradient(x.requires_grad_() ** 2, x) if n == 2 else x.relu_()""",
    "other calls that return their argument": """
        a, y, turned = x.requires_grad_() * 2, x.sum(1), x[:1].expand(2, 3).t()
        same = [a.contiguous(), y.flatten(), torch.dropout(y, 0.5, False)]
        copied = turned.contiguous()
        total = (a.sin() + same[0].cos()).sum() + (y * same[1].exp() * same[2].sin()).sum()
        total = total + (turned * copied.sin()).sum()
        return [self.gradient(total, it) for it in same], self.gradient(total, copied)""",
    "the second derivative of a norm at 0": """
        z = x.requires_grad_() - x.detach() * (x[:, :1] > 0)
        return self.gradient(self.gradient(z.norm(2, 1), x).square(), x)""",
    "a stored gradient that is cleared": """
        x.requires_grad_().sin().sum().backward()
        held, forces = x.grad, -x.grad
        x.grad.data.zero_()
        return forces, held, x.grad""",
    "an early return beside branches of different ranks": """
        y = x.requires_grad_().exp()
        y = y.sum(0) if bool(x.sum() > 0) else y[None]
        if bool(x.sum() > 100):
            return y
        return self.gradient(y.softmax(-1) * y, x)""",
    "a list with an item for each kind in the data": """
        kinds = x.requires_grad_()[:, 0].abs().long()
        parts = [x[kinds == kind].sin().sum(0).square() for kind in torch.unique(kinds)]
        return self.gradient(torch.cat(parts), x)""",
    "pieces whose sizes are data": """
        counts: List[int] = torch.bincount(x[:, 0].abs().long()).tolist()
        parts = [it.sum(0).square() for it in torch.split(x.requires_grad_(), counts)]
        return self.gradient(torch.stack(parts + [it.cos() for it in x.unbind()]), x)""",
    "a strain for any length of batch": """
        count = int((x[:, 0] > 1.2).long().max()) + 1
        strain = torch.zeros(count, 3, 3, dtype=x.dtype).requires_grad_()
        cell = (strain + torch.eye(3, dtype=x.dtype)).view(-1, 3, 3)
        if cell.shape[0] > 1:
            y = torch.einsum("ni,nij->nj", x, cell[(x[:, 0] > 1.2).long()])
        else:
            y = torch.einsum("ni,ij->nj", x, cell.squeeze(0))
        return self.gradient(y.sin(), strain)""",
    "complex numbers on the way": """
        c = torch.complex(x.requires_grad_(), x.sin())
        s = torch.polar(x.exp(), x.cos()) * c.conj() / (c + 2) + torch.exp(1j * x).sum(0)
        y = s.real * s.imag + s.abs()
        return self.gradient(y, x), self.gradient(y, c)""",
    "a gradient on one side of a branch": """
        other = x.detach().exp().requires_grad_()
        y = x.requires_grad_() * 2
        if bool(x.sum() > 0):
            y = y * other.sin()
        found = torch.autograd.grad([y.sum()], [x, other], allow_unused=True)
        return found, found[1] is None""",
    "a gradient that needs a turn of a loop": """
        first, second = x.detach().exp().requires_grad_(), x.detach().cos().requires_grad_()
        y, last = x.requires_grad_() * 2, first * 3
        for turn in range(int(x[0, 0].abs() * 2)):
            last = y.sin()
            if bool(y.sum() > 0):
                y = y * second
        return torch.autograd.grad([(y + last).sum()], [x, first, second], allow_unused=True)""",
    "no NaN from a side that is not taken": """
        root = (x.requires_grad_() - x.detach() + (x.sum() > 0).double()).sqrt()
        y = x * x
        if bool(x.sum() > 0):
            y = y + root
        for turn in range(int(x.sum() > 0)):
            y = y * root
        return self.gradient(self.gradient(y, x), x)""",
    "a mesh in reciprocal space": """
        mesh = (x.requires_grad_()[:, :, None] * torch.arange(4 + n % 2)).sin()
        waves = torch.fft.rfftn(mesh, norm="ortho")
        field = torch.fft.irfftn(waves / (waves.abs() + 1), mesh.shape, norm="ortho")
        y = (field * mesh).sum() + torch.fft.ifft(torch.fft.fft(x, 5).square()).abs().sum()
        return self.gradient(y, x), self.gradient(self.gradient(y, x).square(), x)""",
    "equal eigenvalues and singular values": """
        unit = torch.eye(3, dtype=x.dtype) + (x.requires_grad_() - x.detach()).t() @ x.detach()
        y = torch.linalg.eigh(unit)[0].exp() + torch.linalg.svd(unit)[1].sin()
        return self.gradient(y + torch.linalg.pinv(unit).exp(), x)""",
    "eigenvectors and singular vectors": """
        values, vectors = torch.linalg.eigh(x.requires_grad_().t() @ x.cos() + torch.eye(3), "U")
        left, sizes, right = torch.linalg.svd(x)
        narrow, _, wide = torch.svd(x.t())
        y = (vectors * values.sin() @ vectors.t()).sin().sum() + (narrow @ wide.t()).exp().sum()
        y = y + (left[:, : len(sizes)] * sizes.sin() @ right[: len(sizes)]).exp().sum()
        return self.gradient(y, x), self.gradient(self.gradient(y, x).sin(), x)""",
    "factorizations of complex matrices": """
        c = torch.complex(x.requires_grad_(), x.cos())
        h = c.mH @ c + torch.diag(torch.arange(1.0, 4.0))
        values, vectors = torch.linalg.eigh(h)
        left, sizes, right = torch.linalg.svd(c, False)
        factor = torch.linalg.cholesky(h)
        parts = [
            vectors * values.sin() @ vectors.mH, left * sizes.sin() @ right, torch.linalg.pinv(c),
            torch.cholesky_solve(c.mT, factor), torch.cholesky_inverse(factor), c.acosh() ** c,
            torch.linalg.solve(h + 1j, c.mT), torch.linalg.vector_norm(c, 3) + c,
        ]
        return [self.gradient(it.real.sin() + it.imag.cos() * it.real, x) for it in parts]""",
    "the triangle of a factor that is not read": """
        factor = x.requires_grad_().t() @ x + 9 * torch.eye(3)
        y = torch.cholesky_solve(x.t(), factor).sum() + torch.cholesky_inverse(factor, True)
        return self.gradient(y, factor)""",
    "repeated indices and a padding from the end": """
        at = torch.tensor([0, 2, 2, 1])
        filled = x.requires_grad_().index_fill(1, at[:3], x.sum())
        bags = torch.embedding_bag(x.t(), at, at[:2], False, 1, False, None, False, -1)[0]
        return bags, self.gradient(filled.sin().sum() + bags.exp().sum(), x)""",
    "sizes that broadcast only sometimes": """
        rows = x.requires_grad_()[x[:, 0] >= x[:, 0].max() - 100 * (n % 2)]
        return self.gradient((rows * x).sin(), x)""",
}


def module_of(body):
    holder = type("Model", (torch.nn.Module,), {})()
    holder.weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    module = torch.jit.script(holder)
    module.define(START + textwrap.indent(textwrap.dedent(body), "    ") + "\n")
    return archive_of(module)


def calls():
    generator = torch.Generator().manual_seed(1)
    for rows, n in (5, 2), (6, 3), (5, 0), (7, 1), (1, 2), (5, 4), (8, 3):
        yield torch.randn(rows, 3, dtype=torch.float64, generator=generator), n


def compared(result, expected):
    differences = ivalue.diff(result, expected, rtol=1e-9, atol=1e-9)
    assert differences == []


def slope_of_clamp_at_a_bound():
    x = torch.zeros((), requires_grad=True)
    return torch.autograd.grad(x.clamp(0, 1), x)[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_torch_gives(name):
    if name == "clamp at its bounds" and not slope_of_clamp_at_a_bound():
        pytest.skip("this torch passes no gradient there")
    ours, theirs = ivalue.load(data := module_of(PROGRAMS[name])), torch_load(data)
    assert ours.missing() == []
    for call in calls():
        result = ours(*converted(call, "numpy"))
        with torch.jit.optimized_execution(False):
            compared(result, theirs(*call))


@pytest.mark.parametrize(
    "name", [it for it in PROGRAMS if re.search("twice|any length|no NaN|equal eigen", it)]
)
def test_branches_and_loops_stay_in_one_program(name, tmp_path):
    module = ivalue.load(module_of(PROGRAMS[name]))
    examples = [converted(call, "numpy") for call in calls()]
    program = program_of(module.forward, examples[:2])
    program.verify()
    run = compile_program(program)
    for call in examples:
        assert_same(run(*arguments_of(module.forward, call)), module(*call), "numpy")
    pytest.importorskip("onnxruntime")
    ivalue.export(module, tmp_path / "model.onnx", examples)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return self.gradient(x.requires_grad_().detach() * 2, x)", "not have been used"),
        (
            "y = x.requires_grad_() if bool(x.sum() < 0) else x.detach()\n"
            "return self.gradient(y * self.weight, x)",
            "not have been used",
        ),
        ("return torch.autograd.grad([x.requires_grad_() * 2], [x])", "only for scalar outputs"),
        ("w = self.weight * 2\nreturn self.gradient(x * (w + 1), w)", "weights and constants"),
        (
            "y = x.requires_grad_() * 2\ny.data.clamp_(0, 1)\nreturn self.gradient(y, x)",
            "behind the back of autograd",
        ),
        (
            "x.requires_grad_().sum().backward()\nx.grad.zero_()\nx.sum().backward()\nreturn x",
            "has been read",
        ),
        ("assert n > 9, 'too few'\nreturn self.gradient(x.requires_grad_(), x)", "too few"),
    ],
)
def test_a_refusal_names_its_cause(body, message):
    with pytest.raises(ivalue.ScriptError, match=message):
        ivalue.load(module_of(body))(np.ones((5, 3)), 1)


def test_the_gradient_of_a_weight_starts_empty_at_each_call():
    body = "(x * (self.weight + 1)).sum().backward()\nreturn self.weight.grad"
    module = ivalue.load(module_of(body))
    assert [module(np.ones((5, 3)), 0).tolist() for _ in range(2)] == [[5, 5, 5]] * 2


def test_a_stored_gradient_is_undefined_where_a_branch_gives_none():
    body = """
        y = x.requires_grad_() if bool(x.sum() > 0) else x.detach()
        (y * y).sum().backward()
        return x.grad"""
    module = ivalue.load(module_of(body))
    for sign in 1, -1, 1, -1:
        found = module(np.full((5, 3), sign, float), 0)
        assert found is UNDEFINED if sign < 0 else (found == 2).all()


class Recurrent(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.double()

    def forward(self, x):
        y = self.layer(x.requires_grad_())[0]
        first = torch.autograd.grad([y.sin().sum()], [x], create_graph=True)[0]
        assert first is not None
        return first, torch.autograd.grad([first.square().sum()], [x])[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        ("GRU", {"batch_first": True}),
        ("RNN", {"bias": False, "nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers(kind, options):
    theirs = Recurrent(getattr(torch.nn, kind)(3, 4, **options))
    ours = ivalue.load(archive_of(torch.jit.script(theirs)))
    assert ours.missing() == []
    for shape in (2, 3, 3), (5, 2, 3):
        x = torch.randn(shape, dtype=torch.float64)
        compared(ours(x.numpy().copy()), theirs(x))


class Mesh(torch.nn.Module):
    """Charges from a linear system, spread in reciprocal space, and read back at the atoms."""

    def forward(self, x):
        distances = torch.cdist(x.requires_grad_(), x + 0.1)
        charges = torch.linalg.solve((-distances).exp() + torch.eye(len(x)), x[:, 0].tanh())
        a, b, c = (-(x[:, :, None] - torch.arange(-1, 1, 0.5)).square()).exp().unbind(1)
        density = torch.einsum("n,ni,nj,nk->ijk", charges, a, b, c)
        field = torch.fft.irfftn(torch.fft.rfftn(density) / torch.tensor([1, 2, 4]), density.shape)
        at = x.tanh()[None, None, None]
        felt = torch.nn.functional.grid_sample(field[None, None], at, align_corners=False)
        return torch.autograd.grad([(felt.flatten() * charges).sum()], [x])[0]


def test_long_range_terms_run_and_export_for_any_number_of_atoms(tmp_path):
    ours = ivalue.load(archive_of(torch.jit.script(Mesh())))
    examples = [(torch.randn(rows, 3, dtype=torch.float64).numpy(),) for rows in (6, 9)]
    for (x,) in examples:
        compared(ours(x), Mesh()(torch.tensor(x)))
    pytest.importorskip("onnxruntime")
    ivalue.export(ours, tmp_path / "model.onnx", examples)


def test_missing_follows_a_call_through_an_interface():
    @torch.jit.interface
    class Term(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            pass

    class Bessel(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.special.i0e(x) * torch.special.i1e(x.detach())

    class Model(torch.nn.Module):
        def forward(self, x: torch.Tensor):
            return torch.autograd.grad([self.term.forward(x.requires_grad_()).sum()], [x])

    Model.__annotations__ = {"term": Term}
    model = Model()
    model.term = Bessel()
    assert ivalue.load(archive_of(torch.jit.script(model))).missing() == ["aten::special_i0e"]


def test_an_operator_without_a_derivative_is_listed_and_raises_until_it_gets_one(monkeypatch):
    monkeypatch.setattr(table, "_USERS", {})  # other tests look for what has a derivative
    module = ivalue.load(
        module_of("""
            kept = {"x": x}
            kept["x"].requires_grad_()
            aside = torch.special.i1(x.detach())
            return self.gradient(torch.special.i0e(kept["x"]) * aside, kept["x"])""")
    )
    x = np.linspace(1, 2, 6).reshape(2, 3)
    assert module.missing() == ["aten::special_i0e"]
    with pytest.raises(ivalue.MissingOperatorError, match=r"(?s)i0e has no derivative.*line \d"):
        module(x, 0)
    ivalue.derivative("aten::special_i0e")(lambda g, r, x: g * (x.special_i1e() - x.sign() * r))
    assert module.missing() == []
    wanted = torch.tensor(x, requires_grad=True)
    (torch.special.i0e(wanted) * torch.special.i1(wanted.detach())).sum().backward()
    compared(module(x, 0), wanted.grad)


GRAPH = """
graph(%x : Tensor):
  %on : bool = prim::Constant[value=1]()
  %off : bool = prim::Constant[value=0]()
  %none : NoneType = prim::Constant()
  %marked : Tensor = aten::requires_grad_(%x, %on)
  %y : Tensor = gradients::NAME(%x)
  %z : Tensor = aten::mul(%y, %y)
  %total : Tensor = aten::sum(%z, %none)
  %outputs : Tensor[] = prim::ListConstruct(%total)
  %inputs : Tensor[] = prim::ListConstruct(%x)
  %found : Tensor?[] = aten::grad(%outputs, %inputs, %none, %none, %off, %off)
  return (%found)
"""


def compiled(name):
    return ivalue.ir.compile(ivalue.ir.parse(GRAPH.replace("NAME", name)))


def test_a_users_operator_takes_a_users_derivative():
    ivalue.operator("gradients::cube(Tensor x) -> Tensor")(lambda x: x**3)
    ivalue.operator("gradients::slope(Tensor g, Tensor x) -> Tensor")(lambda g, x: g * 3 * x**2)
    run, x = compiled("cube"), np.arange(6.0)
    with pytest.raises(ivalue.MissingOperatorError, match="gradients::cube has no derivative"):
        run(x)
    ivalue.derivative("gradients::cube")(lambda g, r, x: g.call("gradients::slope", x))
    compared(run(x), [6 * x**5])


def test_the_declared_type_of_a_users_result_is_checked():
    ivalue.operator("gradients::rows(Tensor x) -> Tensor")(lambda x: x.sum(1))
    run, x = compiled("rows"), np.ones((5, 3))
    ivalue.derivative("gradients::rows")(lambda g, r, x: g)
    with pytest.raises(ivalue.ScriptError, match=r"expected a tensor with \[5, 3\], got \[5\]"):
        run(x)
    ivalue.derivative("gradients::rows", result=lambda x: x[:, 0])(lambda g, r, x: g[:, None])
    compared(run(x), [np.full((5, 3), 6.0)])


def test_an_empty_neighbour_list_runs_on_onnx_runtime():
    pytest.importorskip("onnxruntime")
    body = """
        close = (x.requires_grad_()[:, 0] > 0).nonzero().flatten()
        return self.gradient(x[close % len(close)].square(), x)"""
    module = ivalue.load(module_of(body), engine="onnxruntime")
    compared(module(np.ones((5, 3)), 0), np.full((5, 3), 2.0))
    compared(module(-np.ones((5, 3)), 0), np.zeros((5, 3)))
