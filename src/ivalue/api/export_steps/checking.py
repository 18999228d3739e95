"""Run the file that was written beside the model on NumPy, call after call and at several sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ivalue.api.export_steps.subjects import Call, Subject, other_sizes, value_at
from ivalue.backends.onnx.models import OnnxModel, Port
from ivalue.backends.onnx.sessions import Session
from ivalue.backends.onnx.writer import MOVING
from ivalue.errors import Error, ExportError, brief
from ivalue.ir.guards import follow
from ivalue.ir.structures import Structure, flatten, rebuild
from ivalue.kernels.support.casting import widen
from ivalue.types.dtypes import DType

_TOLERANCES = {DType.bfloat16: 5e-2, DType.float16: 1e-2, DType.float32: 1e-3, DType.float64: 1e-6}
# Rounding may move an activation to its next level. A deep network turns that into a few levels of
# a result that may have no more than fifty.
_QUANTIZED_TOLERANCE = 1e-1
# Through these, one level of an operand moves a result by about one of its own. A sigmoid or a
# normalization may make it many.
_LINEAR = """QuantizeLinear DequantizeLinear QLinearConv QLinearMatMul MatMulInteger MatMul Gemm
    Conv ConvTranspose Add Sub Sum Mul Relu Clip Max Min MaxPool AveragePool GlobalAveragePool
    ReduceMean Concat Split Pad Shape Cast"""
_KEEPING_LEVELS = frozenset([*MOVING, *_LINEAR.split()])
_LEAST_SCALE = 1e-3
_MASKED = -1e4
_LEAST_CALLS_WITH_STATE = 3


class Refused(Exception):
    """The model itself raises for a call."""


def _default_tolerance(sources: frozenset[str | DType]) -> float:
    """Return what the coarsest numbers that an output depends on allow."""
    if any(isinstance(it, str) and ("Quantize" in it or "QLinear" in it) for it in sources):
        return _QUANTIZED_TOLERANCE
    return max((_TOLERANCES[it] for it in _TOLERANCES if it in sources), default=0.0)


def _allowed_errors(model: OnnxModel) -> dict[str, float]:
    """Bound quantized outputs in their own levels: one, and one for each two nodes that round."""
    return {
        name: grid.step * (1.5 + grid.roundings // 2)
        for name, grid in model.grids.items()
        if all(it in _KEEPING_LEVELS for it in model.sources[name] if isinstance(it, str))
    }


class Checker:
    def __init__(
        self, subject: Subject, model: OnnxModel, session: Session, tolerance: float | None
    ) -> None:
        self._subject, self._model, self._session = subject, model, session
        drawn = model.random_outputs
        self._tolerances = {
            name: _default_tolerance(sources) if tolerance is None else tolerance
            for name, sources in model.sources.items()
            if name not in drawn
        }
        self._largest_errors = _allowed_errors(model) if tolerance is None else {}
        self.count = 0
        self.largest_difference = 0.0
        self.sizes: dict[str, list[int]] = {}
        """The values that each dynamic size has had."""
        self._start()

    def _start(self) -> None:
        self._module = self._subject.method.owner.fork()
        self._state = [leaf for it in self._subject.program.state for leaf in it.first]
        self._is_fresh = True

    def run(self) -> None:
        subject = self._subject
        for at, call in enumerate(subject.calls, 1):
            try:
                self._continue_or_restart(call)
            except Refused as refused:
                raise ExportError(f"the model raises for example {at}: {refused}") from None
        while self._state and self.count < _LEAST_CALLS_WITH_STATE:
            if not self._tried(subject.calls[-1], restarts=False):
                break
        base = subject.sizes_in(last := subject.calls[-1])
        changed = {it: next(other_sizes(base[it]), base[it]) for it in self._unvaried(base)}
        if len(changed) > 1:
            self._tried(subject.resized(last, base | changed))
        for symbol in base:
            # Sizes that are equal in the example may have to stay so.
            for group in [symbol], [it for it in base if base[it] == base[symbol]]:
                for size in other_sizes(base[symbol]):
                    if symbol in self._unvaried(base):
                        self._tried(subject.resized(last, base | dict.fromkeys(group, size)))
        if (stuck := self._unvaried(base)) and subject.needs_other_sizes:
            raise ExportError(
                f"the model took no other size for {stuck[0].name} than {base[stuck[0]]}; "
                "give an example with another, or leave that size fixed"
            )

    def _unvaried(self, sizes: dict[Any, int]) -> list[Any]:
        return [it for it in sizes if len(self.sizes[it.name]) == 1]

    def _tried(self, call: Call, restarts: bool = True) -> bool:
        try:
            self._continue_or_restart(call) if restarts else self._compare(call)
        except Refused:
            self._start()
            return False
        return True

    def _continue_or_restart(self, call: Call) -> None:
        """The state that earlier calls left may not suit the sizes of this one."""
        try:
            self._compare(call)
        except Refused:
            if self._is_fresh or not self._state:
                raise
            self._start()
            self._compare(call)

    def _compare(self, call: Call) -> None:
        subject, program = self._subject, self._subject.program
        try:
            expected = subject.run(self._module, call)
        except Error as error:
            raise Refused(error) from None
        self.count, self._is_fresh = self.count + 1, False
        sizes = {it.name: size for it, size in subject.sizes_in(call).items()}
        for name, size in sizes.items():
            self.sizes[name] = sorted({*self.sizes.get(name, ()), size})
        where = f"call {self.count}" + "".join(f", {it} = {size}" for it, size in sizes.items())
        try:
            found = self._session.run([value_at(call, it) for it in program.inputs] + self._state)
        except Exception as error:
            raise ExportError(
                f"ONNX Runtime fails where the model runs ({where}): {error}"
            ) from None
        self._state = found[len(found) - len(self._state) :]
        assert program.result is not None
        parts = [(program.result, expected)]
        parts += [(it.structure, follow(self._module, it.path[1:])) for it in program.state]
        results, ports = iter(found), iter(self._model.outputs)
        for structure, value in parts:
            if problem := self._problem(structure, value, results, ports):
                raise ExportError(
                    f"the file does not give the model's results ({where}): {problem}"
                )

    def _problem(
        self, structure: Structure, value: Any, results: Iterator[Any], ports: Iterator[Port]
    ) -> str | None:
        # Taking both apart afresh gives them the same placeholders.
        ours, theirs = flatten(structure, rebuild(structure, results)), flatten(structure, value)
        if ours is None or theirs is None:
            return "a result has another dtype, shape or nesting than was declared"
        for found, expected, port in zip(ours, theirs, ports, strict=False):
            # Its dtype and fixed sizes were compared above.
            if port.name in self._tolerances and (
                problem := self._difference(found, expected, port.name)
            ):
                return f"{port.name} {problem}"
        return None

    def _difference(self, found: Any, expected: Any, name: str) -> str | None:
        allowed = self._tolerances[name]
        if isinstance(expected, list) and len(found) != len(expected):
            return f"has {len(found)} items, not {len(expected)}"
        if isinstance(expected, list):
            pairs = zip(found, expected, strict=True)
            return next(filter(None, (self._difference(*it, name) for it in pairs)), None)
        found, expected = np.asarray(found), np.asarray(expected)
        if found.shape != expected.shape:
            return f"has the shape {brief(found.shape)}, not {brief(expected.shape)}"
        if expected.dtype.kind in "biuU":  # rounding may decide a few
            wrong = np.count_nonzero(found != expected)
            is_close = wrong <= allowed * expected.size
            return None if is_close else f"differs in {wrong} of {expected.size} elements"
        found, expected = widen(found), widen(expected)
        is_finite = np.isfinite(expected)
        if not is_finite.all():
            if not np.array_equal(found[~is_finite], expected[~is_finite], equal_nan=True):
                return "is not infinite or NaN where the model's is"
            found, expected = found[is_finite], expected[is_finite]
        with np.errstate(all="ignore"):
            errors, sizes = np.abs(found - expected), np.abs(expected)
            # What a mask has filled in would hide any error in the other elements.
            sizes = np.where((expected.real <= _MASKED) & (errors == 0), 0, sizes)
            scale = float(sizes.max(initial=_LEAST_SCALE))
            share = float(errors.max(initial=0)) / scale
            least = _LEAST_SCALE / scale * max(sizes.size, 1) ** 0.5
            spread = np.linalg.norm(errors / scale) / max(np.linalg.norm(sizes / scale), least)
        for value, of in (share, "largest element"), (spread, "norm"):
            if not value <= allowed:
                return f"differs by {value:.2g} of its {of}; {allowed:g} is allowed"
        if (error := share * scale) > self._largest_errors.get(name, error):
            step = self._model.grids[name].step
            most = int(self._largest_errors[name] / step)
            return f"differs by {error / step:.0f} steps of its quantization; {most} are allowed"
        self.largest_difference = max(self.largest_difference, share)
        return None
