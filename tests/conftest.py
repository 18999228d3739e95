import pytest
from hypothesis import settings

from tests.cases import CASES
from tests.corpus import CORPUS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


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
