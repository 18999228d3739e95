"""The names with which a pickle runs code, or reaches files, processes or the network.

No such list is complete. That is why every unknown name that is not here is flagged.
"""

from __future__ import annotations

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from functools import lru_cache

GETATTR = "builtins.getattr"
_CODE, _FILES = "can run code", "can read or write files"
_PROCESSES, _NETWORK = "can start or control processes", "can use the network"

# A module or class stands for all that is in it. One marked "^" counts only at the start of a
# name, since other packages have harmless modules of that name.
_DANGERS = {
    _CODE: """
        builtins.{eval exec execfile compile apply breakpoint input help license getattr setattr
            delattr globals locals vars}
        importlib _frozen_importlib _frozen_importlib_external imp _imp zipimport pkgutil runpy
        ^pickle ^_pickle pickle.{load loads _load _loads Unpickler _Unpickler}
        _pickle.{load loads Unpickler} ^code ^profile ^trace ^test ^pdb
        cPickle marshal shelve dill cloudpickle joblib.{load externals.cloudpickle}
        joblib.numpy_pickle.load jsonpickle ctypes _ctypes cffi _cffi_backend sys gc inspect
        code.{interact compile_command InteractiveInterpreter InteractiveConsole} codeop
        pdb.{run runeval runcall runctx Pdb main set_trace}
        bdb cProfile profile.{run runctx Profile _Utils} trace.{Trace main} timeit doctest
        pydoc _pyrepl idlelib lib2to3 py_compile compileall site.{addpackage addsitedir main}
        unittest atexit _thread threading.{Thread Timer settrace setprofile} tkinter _tkinter
        _interpreters _xxsubinterpreters _testcapi _testinternalcapi
        operator.{attrgetter methodcaller} _operator.{attrgetter methodcaller}
        types.{CodeType FunctionType LambdaType} string.Formatter dataclasses._create_fn
        typing.{get_type_hints ForwardRef._evaluate _eval_type} annotationlib logging.config
        yaml.{load load_all unsafe_load unsafe_load_all full_load full_load_all}
        sympy.{sympify parse_expr lambdify parsing core.sympify utilities.lambdify}
        numpy.{load f2py testing distutils ctypeslib lib.npyio lib._npyio_impl lib.format}
        pandas.{eval read_pickle core.computation} hydra.utils hydra._internal IPython
        torch.{load compile package _dynamo.guards _inductor.codecache _inductor.compile_worker}
        torch.{serialization.load serialization._load serialization._legacy_load export.load}
        torch.{jit.load jit._serialization jit.CompilationUnit jit.unsupported_tensor_ops}
        torch.{ops.load_library classes.load_library _ops._Ops.load_library}
        torch._classes._Classes.load_library torch._utils._import_dotted_name
        torch.utils.{cpp_extension bottleneck _config_module data.datapipes.utils.decoder}
        torch.fx.graph_module.{reduce_graph_module reduce_package_graph_module _exec_with_source
            reduce_deploy_graph_module _forward_from_src _method_from_src}
        torch.fx.experimental.symbolic_shapes.ShapeEnv
        __import__ __globals__ __builtins__ __subclasses__ __getattribute__ __getattr__ __dict__
        __setattr__ __code__ __closure__ __class__ __base__ __bases__ __mro__ __loader__ __spec__
        __self__ __func__ __wrapped__ __reduce__ __reduce_ex__ f_globals f_builtins gi_frame
    """,
    _PROCESSES: """
        os posix nt subprocess _posixsubprocess _winapi popen2 pty multiprocessing
        commands.{getoutput getstatusoutput getstatus} pipes.Template concurrent.futures asyncio
        platform.{popen _syscmd_ver _syscmd_file architecture} signal.{signal alarm raise_signal
            pthread_kill} _signal builtins.{exit quit} _sitebuiltins webbrowser antigravity
        pip ensurepip venv distutils setuptools psutil pexpect _osx_support _aix_support mailcap
        uuid.{_get_command_stdout _popen} torch.utils.collect_env torch.multiprocessing.spawn
        torch.distributed.{run launch elastic}
    """,
    _FILES: """
        builtins.{open file} io.{open open_code FileIO} _io.{open open_code FileIO} _pyio
        codecs.open shutil tempfile glob fileinput linecache mmap fcntl winreg netrc mailbox
        zipfile zipapp tarfile gzip.{open GzipFile} bz2.{open BZ2File} lzma.{open LZMAFile}
        sqlite3 _sqlite3 dbm posixpath ntpath genericpath tokenize.open argparse.FileType
        logging.{FileHandler basicConfig handlers} h5py.File
        numpy.{save savez savez_compressed savetxt loadtxt genfromtxt fromfile fromregex memmap
            ndarray.tofile ndarray.dump DataSource lib._datasource}
        pandas.{read_csv read_table read_json io}
        torch.{save from_file serialization.save serialization._open_file PyTorchFileWriter}
        torch.{serialization._open_file_like _C.PyTorchFileWriter _C.PyTorchFileReader}
        aten.{save from_file} _VariableFunctionsClass.from_file
        UntypedStorage.from_file TypedStorage.from_file
    """,
    _NETWORK: """
        ^ssl ssl.{SSLContext SSLSocket get_server_certificate create_connection}
        socket _socket _ssl socketserver http.{client server} httplib urllib.request urllib2
        urllib.{urlopen urlretrieve} urllib3 requests httpx aiohttp ftplib smtplib poplib imaplib
        nntplib telnetlib xmlrpc paramiko fsspec boto3 torch.hub torch.utils.model_zoo
        huggingface_hub.{hf_hub_download snapshot_download file_download}
    """,
}
_PLAIN_DATA = """
    os.{stat_result terminal_size} posix.{stat_result uname_result} socket.{AddressFamily
    SocketKind} inspect.{Signature Parameter _ParameterKind _empty}
    dill._dill.{_load_type _create_array _create_namedtuple} dill.dill._load_type
"""
_MOST_STEPS = 6


def expand_braces(text: str) -> list[str]:
    """Return the names in a table, where "a.{b c}" is short for "a.b a.c"."""
    names = []
    for group in text.split("}"):
        plain, brace, inside = group.partition("{")
        words = plain.split()
        prefix = words.pop() if brace else ""
        names += [*words, *(prefix + word for word in inside.split())]
    return names


_REASONS = {name: reason for reason, text in _DANGERS.items() for name in expand_braces(text)}
_EXCEPTIONS = frozenset(expand_braces(_PLAIN_DATA))
_OLD_NAMES = {".".join(old): ".".join(new) for old, new in NAME_MAPPING.items()}


@lru_cache(maxsize=4096)
def danger_of(name: str) -> str | None:
    """Say what a qualified name can do, or return None if it is not known to be dangerous.

    Every run of its steps counts, since `torch.serialization.os.system` is `os.system`.
    """
    if name in _EXCEPTIONS or name.startswith("__torch__."):  # which Python cannot import
        return None
    steps = _OLD_NAMES.get(name, name).split(".")
    steps[:1] = IMPORT_MAPPING.get(steps[0], steps[0]).split(".")
    if reason := _REASONS.get("^" + steps[0]):
        return reason
    for start in range(len(steps)):
        for stop in range(start + 1, min(start + _MOST_STEPS, len(steps)) + 1):
            if reason := _REASONS.get(".".join(steps[start:stop])):
                return reason
    # A path is data, but its methods open and delete files.
    is_method = "pathlib" in steps[:-1] and any(step.endswith("Path") for step in steps[:-1])
    return _FILES if is_method else None
