"""`ScriptModule`: a module from an archive, with its attributes and its methods."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cmp_to_key
from operator import attrgetter
from typing import Any, NoReturn, Self

from ivalue import display, limits
from ivalue.errors import (
    Attribute,
    ConversionError,
    KindError,
    ScriptError,
    UsageError,
    brief,
    printable,
)
from ivalue.runtime import assigning, weights
from ivalue.runtime.code import ModelCode
from ivalue.runtime.hooks import call_with_hooks
from ivalue.runtime.instances import Instance
from ivalue.runtime.methods import ScriptMethod
from ivalue.runtime.restoring import SAVED_STATE, BoundedRunner, is_unrestored
from ivalue.runtime.trees import Member, call
from ivalue.stored import stable_name
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import MethodSignature
from ivalue.types.relations import may_hold_tensors
from ivalue.values.conversion import convert
from ivalue.values.libraries import packed_state
from ivalue.values.objects import Object
from ivalue.values.tree.structure import Entries, children

_USUAL_PATH = 256


class NoSuchMemberError(UsageError, AttributeError, KeyError, IndexError):
    """An object has no attribute, constant, method or submodule of this name or number."""


class ScriptObject(Member):
    """An instance of a class that an archive defines.

    Attributes, constants, properties and methods read as Python's do. A name that this class
    uses itself, or that is no identifier, reads as an item: `obj["train"]`.
    """

    __slots__ = ("_extra_files",)
    # Python's own lookup does not see this dict, so every read by a user reaches `__getattr__`.
    __dict__ = vars(Instance)["_attributes"]
    _extra_files: dict[str, bytes]

    def _empty_like(self) -> Self:
        make, arguments = self._pickled_shell()
        empty: Self = make(*arguments)
        return empty

    def _pickled_shell(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        arguments = self._code, self._class_type.name, self._trainable, self._extra_files
        is_subclass = type(self) not in (ScriptObject, ScriptModule)
        return new_object, (*arguments, type(self)) if is_subclass else arguments

    def _signatures(self) -> Iterable[MethodSignature]:
        return self._definition.signatures

    def _sort_key(self) -> Any:
        if "__lt__" not in self._definition.methods:
            return super()._sort_key()
        return cmp_to_key(_compare)(self)

    def get_method(self, name: str) -> ScriptMethod:
        """Return the method of this name."""
        if (function := self._definition.methods.get(name)) is None:
            listed = ", ".join(self.method_names()[:20]) or "none"
            raise NoSuchMemberError(f"{self!r} has no method {brief(name)}; it has: {listed}")
        return ScriptMethod(self, function)

    def method_names(self) -> list[str]:
        """Return the names of the methods, without those of hooks."""
        hooks = {*self._definition.pre_hooks, *self._definition.hooks}
        return [name for name in self._definition.methods if name not in hooks]

    def _attribute(self, name: str) -> Any:
        definition = self._definition
        holds_tensors = may_hold_tensors(definition.attributes.get(name, model.NONE))
        # Telling state from weights needs the compiler, which reading a parameter should not.
        if holds_tensors and name not in definition.parameters:
            self._own_tree().make_state_writable(self)
        return vars(self)[name]

    def _member(self, name: str) -> Any:
        definition = self._definition
        if name in vars(self):
            return self._attribute(name)
        if name in definition.methods:
            return ScriptMethod(self, definition.methods[name])
        if name in definition.constants:
            return weights.substitution({})(definition.constants[name])
        if f"__{name}_getter" in definition.methods:
            return self.get_method(f"__{name}_getter")()
        if name in _OF_FORWARD and "forward" in definition.methods:
            return getattr(self.get_method("forward"), name)
        if name in definition.attributes and is_unrestored(self):
            raise NoSuchMemberError(f"{self!r} gets its {brief(name)} when a method is called")
        raise NoSuchMemberError(f"{self!r} has no attribute or method {brief(name)}")

    def __getattr__(self, name: str) -> Any:
        if name[:1] == "_" and name != SAVED_STATE and (name in _SLOTS or _is_protocol(name)):
            raise AttributeError(name)
        return self._member(name)

    def __getitem__(self, name: Any) -> Any:
        if not isinstance(name, str):
            raise NoSuchMemberError(f"expected the name of an attribute, got {brief(name)}")
        return self._member(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if f"__{name}_setter" in self._definition.methods:
            self.get_method(f"__{name}_setter")(value)
        elif name not in self._definition.attributes:
            reason = "is a constant" if name in self._definition.constants else "is no attribute"
            raise NoSuchMemberError(f"{brief(name)} {reason} of {self!r}")
        else:
            try:
                assigning.assign(self, name, value)
            except ConversionError as error:
                raise error.at(Attribute(name)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> NoReturn:
        raise KindError(f"the attributes of {self!r} cannot be deleted")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.method_names(), *self._definition.constants]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy: Self = assigning.deep_copy(self, memo)
        return copy


class ScriptModule(ScriptObject):
    """A module that `ivalue.load` read from an archive. Calling it runs `forward`."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        definition = self._definition
        forward = definition.methods.get("forward") or self.get_method("forward")._function
        if not (definition.pre_hooks or definition.hooks):
            return call(self, forward, args, kwargs)
        boundary = self._code.linker.boundary(forward)
        return boundary.writing_back(self._call_with_hooks, (args, kwargs))

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        definition = self._definition
        forward = definition.methods["forward"]
        inputs = tuple(self._code.linker.boundary(forward).arguments(args, kwargs))
        return call_with_hooks(definition, inputs, ScriptMethod(self, forward), self.get_method)

    @property
    def extra_files(self) -> dict[str, bytes]:
        """The files that were saved beside the module. Changes are kept by `save`."""
        return self._extra_files

    @property
    def sources(self) -> dict[str, str]:
        """The text of each source file in the archive, by the qualifier of what it defines."""
        return self._code.sources()

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every submodule."""
        mode = convert(mode, model.BOOL)
        for _, module in self.named_modules():
            if module._definition.attributes.get("training") is model.BOOL:
                module._attributes["training"] = mode
        return self

    def eval(self) -> Self:
        """Turn `training` off here and in every submodule."""
        return self.train(False)

    def missing(self) -> list[str]:
        """Return the operators and custom classes that a call may need and that are not there."""
        from ivalue.runtime.needs import needs_of  # it needs the compiler

        return needs_of(self).missing

    def fork(self) -> Self:
        """Return a module that shares these weights and has its own copy of the state."""
        forked: Self = assigning.fork(self)
        return forked

    def named_children(self) -> Iterator[tuple[str, ScriptModule]]:
        return iter([it for it in self._attributes.items() if isinstance(it[1], ScriptModule)])

    def named_modules(self) -> Iterator[tuple[str, ScriptModule]]:
        """Yield this module, under the name "", and each one below it once."""
        seen, pending, spelled = set(), [("", self)], 0
        while pending:
            path, module = entry = pending.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            yield entry
            attributes = module._attributes
            if len(path) > _USUAL_PATH:
                spelled += len(path) * len(attributes)
                limits.current().check_inflation(len(seen) * 64, spelled, "the text of the paths")
            for name, held in reversed(attributes.items()):
                if isinstance(held, ScriptModule):
                    pending.append((f"{path}.{name}" if path else name, held))

    def _named_tensors(self, names: Callable[[ScriptModule], Iterable[str]]) -> Iterator[Any]:
        seen = {id(None)}
        for path, module in self.named_modules():
            for name in names(module):
                if id(tensor := module._attributes.get(name)) not in seen and is_tensor(tensor):
                    seen.add(id(tensor))
                    yield f"{path}.{name}" if path else name, tensor

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return self._named_tensors(attrgetter("_definition.parameters"))

    def named_buffers(self) -> Iterator[tuple[str, Any]]:
        self._own_tree().make_state_writable(self)
        return self._named_tensors(attrgetter("_definition.buffers"))

    def children(self) -> Iterator[ScriptModule]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[ScriptModule]:
        return (module for _, module in self.named_modules())

    def parameters(self) -> Iterator[Any]:
        return (tensor for _, tensor in self.named_parameters())

    def buffers(self) -> Iterator[Any]:
        return (tensor for _, tensor in self.named_buffers())

    def state_dict(self) -> dict[str, Any]:
        """Return the parameters and buffers by their dotted names. No tensor is copied."""
        from ivalue.values.plain_forms import state_dict

        return state_dict(self, entries_of=_torch_state)

    def load_state_dict(self, tensors: Mapping[str, Any], strict: bool = True) -> None:
        """Replace parameters and buffers by copies of `tensors`. An error changes nothing.

        Shapes must match, and dtypes are converted. Unless `strict` is false, so must the names.
        """
        assigning.load_state_dict(self, self.state_dict(), tensors, strict)

    def _code_owner(self) -> object:
        return self._code

    def _code_entries(self) -> dict[str, Any]:
        constants = list(self._code.constants)  # a frozen module's weights are among them
        return {"code": self.sources, "constants": constants, "extra_files": self.extra_files}

    def _state_attributes(self) -> Iterable[tuple[str, Any]]:
        held, definition, entries = self._attributes, self._definition, []
        for name in SAVED_STATE, *definition.parameters, *definition.buffers:
            if name in held:
                entries.append((name, held[name]))
        return [*entries, *self.named_children()]

    def _other_weights(self) -> Iterable[tuple[str, Any]]:
        packed = [(name, packed_state(held)) for name, held in self._attributes.items()]
        constants = [(name, packed_state(held) or held) for name, held in self._constants()]
        found = [*packed, *constants]
        return [each for each in found if each[1] is not None and not _is_traced_number(each[1])]

    def _constants(self) -> Iterable[tuple[str, Any]]:
        if not self._code.constants or self._own_tree().root(self) is not self:
            return ()
        return [(f"CONSTANTS.c{at}", held) for at, held in enumerate(self._code.constants)]

    def __getitem__(self, key: Any) -> Any:
        """Return a member by its name, or a submodule by its position."""
        if not isinstance(key, int | slice):
            return super().__getitem__(key)
        try:
            return list(self.children())[key]
        except IndexError:
            raise NoSuchMemberError(f"{self!r} has no submodule number {key}") from None

    def __len__(self) -> int:
        return sum(1 for _ in self.named_children())

    def __bool__(self) -> bool:
        return True

    def __contains__(self, name: object) -> bool:
        return name in vars(self)

    def __repr__(self) -> str:
        return f"<ScriptModule {printable(self._class_type.name[:200])}>"

    def _repr_html_(self) -> str:
        return display.summary_html(self)


def _compare(left: ScriptObject, right: ScriptObject) -> int:
    less_than, runner = left._definition.methods["__lt__"], BoundedRunner.current.get()
    is_less = runner.run(less_than, left, right) if runner else call(left, less_than, (right,), {})
    return -1 if is_less else 1


def _is_protocol(name: str) -> bool:
    """Protocols such as NumPy's and notebooks' must never be answered by a file."""
    return name.startswith(("_repr_", "_ipython_")) or name[:2] == name[-2:] == "__"


_SLOTS = {"_class_type", *Instance.__slots__, *Member.__slots__, *ScriptObject.__slots__}
_OF_FORWARD = ("code", "graph", "inlined_graph")


def _torch_state(node: Any) -> Entries | None:
    return node._state_attributes() if isinstance(node, Object) else children(node)


def _is_traced_number(constant: Any) -> bool:
    is_single = is_tensor(constant) and not constant.shape
    return is_single and dtype_of(constant) in (DType.float64, DType.int64)


@stable_name()
def new_object(
    code: ModelCode,
    name: str,
    trainable: frozenset[str] = frozenset(),
    extra_files: Mapping[str, bytes] | None = None,
    module_class: type[ScriptModule] = ScriptModule,
) -> ScriptObject:
    """Return an instance, with no attributes yet, of a class that `code` defines."""
    definition = code.find_class(name)
    if definition is None:
        raise ScriptError(f"the class {name} is not defined")
    made = object.__new__(module_class if definition.is_module else ScriptObject)
    slots = {"_class_type": definition.class_type, "_code": code, "_definition": definition}
    slots |= {"_trainable": trainable, "_extra_files": dict(extra_files or {}), "_tree": None}
    slots["_attributes"] = {}
    for slot, value in slots.items():
        object.__setattr__(made, slot, value)
    return made
