import gc
import os

import pytest

from ivalue.values.collector import collector_paused


def test_pauses_that_overlap_end_with_the_collector_on():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    second.__enter__()
    assert not gc.isenabled()
    first.__exit__(None, None, None)
    assert gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_forked_during_a_pause_collects():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0
