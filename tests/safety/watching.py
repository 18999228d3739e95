"""Do a job on untrusted input, and report whatever happens besides a result or our error."""

import os
import pickle
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zoneinfo
from pathlib import Path

import ivalue
from tests.safety.printing import assert_is_text

MEMORY_CAP = 2 << 30
CPU_SECONDS = 20
"""Ends a job that hangs. The target of 2 s is the growth benchmark's to check."""

_OUTWARD = ("os.system", "os.exec", "os.posix_spawn", "os.fork", "os.mkdir", "subprocess", "socket")
_OUTWARD += ("ctypes.dlopen", "pickle.find_class")
_TEMPORARY = tempfile.gettempdir()
_NAMED_BY_FILES = "this", "a", "__torch__"
_INSTALLED = sys.prefix, sys.base_prefix, str(Path(ivalue.__file__).parent), *zoneinfo.TZPATH


class OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for damage to a file."""


def _out_of_time(*_):
    raise OutOfTime


def _address_space():
    """Torch's libraries alone may map more than the cap."""
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _is_outward(event, arguments):
    if event == "import":
        return arguments[0].partition(".")[0] in _NAMED_BY_FILES
    if event == "open" and not isinstance(arguments[0], int):
        if arguments[0] == _TEMPORARY:  # a file with no name, for what is unpacked
            return False
        return not os.path.abspath(os.fsdecode(arguments[0])).startswith((os.getcwd(), *_INSTALLED))
    return event.startswith(_OUTWARD)


class Watch:
    """Caps the memory of this process for good, so make one only inside `in_child`."""

    def __init__(self):
        self.faults, self.seconds, self._events = {}, {}, []
        cap = MEMORY_CAP + (_address_space() if sys.modules.get("torch") else 0)
        for limit in resource.RLIMIT_AS, resource.RLIMIT_FSIZE:
            resource.setrlimit(limit, (cap, cap))
        signal.signal(signal.SIGPROF, _out_of_time)
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "torch.quantize_per_tensor|The PyTorch API of nested")
        sys.addaudithook(self._audit)

    def _audit(self, event, arguments):
        if _is_outward(event, arguments):
            self._events.append(f"{event} {arguments[:1]!r}")

    def __call__(self, label, job, *arguments, **options):
        """Return the result of `job`, or None if it raised."""
        self._events.clear()
        start, result = time.process_time(), None
        try:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                result = job(*arguments, **options)
            except ivalue.Error as error:
                assert_is_text(message := str(error))
                assert len(message) < 5000, f"a message of {len(message)} characters"
                assert "MemoryError" not in message, message
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            assert not self._events, self._events[:3]
        except (Exception, OutOfTime) as error:
            frames = [(f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__)]
            places = [f"{Path(code.co_filename).name}:{line}" for code, line in frames[-5:]]
            self.faults[label] = f"{type(error).__name__} {str(error)[:200]!a} {' '.join(places)}"
        self.seconds[label] = time.process_time() - start
        return result


def in_child(function, *arguments):
    """Return `function(*arguments)` from a forked process, which may crash or be capped."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writer, "wb") as pipe:
                pickle.dump(function(*arguments), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not answer:
        raise ChildProcessError(f"no answer from the child, whose status was {status}")
    return pickle.loads(answer)
