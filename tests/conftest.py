import logging
import random
import sys
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.cases import CASES
from tests.corpus import CORPUS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# TorchScript knows operators by their id() and does not keep them alive. Once a library is gone,
# any attribute that gets an operator's address is taken for it, and its module does not script.
OPERATORS = []
register_builtin = torch.jit._builtins._register_builtin


def register_and_keep(operator, name):
    OPERATORS.append(operator)
    register_builtin(operator, name)


torch.jit._builtins._register_builtin = register_and_keep


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_collectstart():
    """Give the constants of a test module the same values whatever was imported before it."""
    seed()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Give a test and its fixtures the same values whatever ran before it."""
    seed()


@pytest.fixture
def corpus():
    """The folder of real files, which is not part of the project."""
    if CORPUS is None:
        pytest.skip("set IVALUE_CORPUS to the folder of real files")
    return CORPUS


@pytest.fixture
def cases():
    """The folder of inputs with known right values, which is not part of the project."""
    if CASES is None:
        pytest.skip("set IVALUE_CASES to the folder of cases")
    return CASES


@pytest.fixture(autouse=True)
def specializer_errors(request):
    """Fail a test in which the specialiser fell back to plain code through a fault of its own."""
    handler, logger = BufferingHandler(sys.maxsize), logging.getLogger("ivalue.ir")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    errors = [record.exc_info[1] for record in handler.buffer if record.exc_info]
    if errors and not request.node.get_closest_marker("unsound_graph"):
        raise errors[0]


@pytest.fixture(autouse=True)
def verified_programs(request, monkeypatch):
    """Run the verifier after every pass that builds a graph, in whichever test reaches it."""
    if request.node.get_closest_marker("unsound_graph"):
        return
    from ivalue.ir.overloads import check_schemas
    from ivalue.passes import batch_norms
    from ivalue.passes.decompose.rewriting import Decomposer
    from ivalue.passes.flat.flattening import _Attempt
    from ivalue.passes.functionalize.rewriting import _Rewriter
    from ivalue.passes.specialize.specializer import Specializer

    def check_graph(graph):
        graph.verify()
        check_schemas(graph)

    def after(owner, name, check):
        def checked(*arguments):
            check(result := original(*arguments), *arguments)
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, checked)

    def check_before_folding(_, notes, snapshot):
        if batch_norms.batch_norms(notes):
            check_graph(notes.graph)

    after(batch_norms, "fix_statistics", check_before_folding)
    after(Specializer, "run", lambda made, *_: made.program.verify())
    after(_Attempt, "program", lambda program, _: program.verify())
    after(_Rewriter, "rewrite", lambda _, rewriter, program, *options: program.verify())
    # Its subclasses differentiate, transpose rows and prepare for ONNX.
    after(Decomposer, "run", lambda made, _: check_graph(made.graph))


@pytest.fixture(autouse=True)
def checked_predictions(monkeypatch):
    """Compare each prediction of the specialiser with what the kernel does on zeros."""
    from ivalue.passes.specialize import predicting
    from tests.operators.probing import false_claims

    predict, faults = predicting.predict, []

    def predict_checked(operation, arguments, *mode):
        predicted = predict(operation, arguments, *mode)
        if predicted and (claims := false_claims(operation, arguments, predicted)):
            faults.append((operation.schema.full_name, claims, arguments, predicted))
        return predicted

    monkeypatch.setattr(predicting, "predict", predict_checked)
    yield
    assert not faults


def pytest_configure(config):
    config.addinivalue_line("markers", "unsound_graph: a graph lies, so specialising it may raise")
