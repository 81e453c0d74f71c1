"""Kernel time by name, by kind of arithmetic and precision, by module and by backend."""

from collections import defaultdict
from typing import Literal, get_args

import numpy as np

from advisor.features.kineto import kernel_names
from advisor.features.kineto.launches import Launches
from advisor.features.kineto.nesting import Nesting
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import NONE, Ints, Mask, Table, largest
from advisor.model.trace import Backends, KernelTime, MathKind, MathTime, ModuleKernels, Precision

MAX_KERNELS = 15
MAX_MODULES = 40
MAX_NAME_LENGTH = 120

_KINDS: tuple[MathKind, ...] = get_args(MathKind)
_PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_LIBRARY_CONV = r"aten::(cudnn|miopen)_(depthwise_)?convolution"
# torch picks its own depthwise kernel with cuDNN on as well, so that one is no fallback.
_NATIVE_CONV = r"aten::_?(slow_conv|thnn_conv(?!_depthwise))"
_LIBRARY_RNN = r"aten::(_cudnn|miopen)_rnn(_backward)?$"
_RNN = r"aten::(lstm|gru|rnn_tanh|rnn_relu)$"
_OPERATORS_OF_KIND: dict[MathKind, str] = {
    "conv": r"aten::\w*conv(olution|\dd|_transpose)",
    "rnn": f"{_RNN}|{_LIBRARY_RNN}",
}


class Kernels:
    def __init__(self, launches: Launches, operators: Table, steps: Steps) -> None:
        kernels = launches[~launches.work.named(kernel_names.TRANSFER)]
        self.table, self.calls = kernels.work, kernels.calls
        self.total = float(self.table.duration.sum())
        self._operators, self._steps = operators, steps
        self._kind = self._classify()
        precisions = [_PRECISIONS.index(kernel_names.precision(name)) for name in self.table.names]
        self._precision = np.array(precisions, dtype=int)[self.table.name]

    def by_name(self) -> list[KernelTime]:
        calls, time = self.table.total_by_name(), self.table.total_by_name(self.table.duration)
        return [
            KernelTime(
                name=self.table.names[name].removeprefix("void ")[:MAX_NAME_LENGTH],
                calls=self._steps.per_step(calls[name]),
                device_ms=self._steps.ms_per_step(time[name]),
                share=time[name] / self.total,
            )
            for name in largest(time, MAX_KERNELS)
        ]

    def by_precision(self) -> list[MathTime]:
        times: dict[tuple[int, int], float] = defaultdict(float)
        rows = (self._kind != NONE) & (self.table.duration > 0)
        columns = (column[rows].tolist() for column in (self._kind, self._precision, self.table.duration))
        for kind, precision, time in zip(*columns, strict=True):
            times[kind, precision] += time
        return [
            MathTime(
                kind=_KINDS[kind],
                precision=_PRECISIONS[precision],
                device_ms=self._steps.ms_per_step(time),
                share=time / self.total,
            )
            for (kind, precision), time in sorted(times.items(), key=lambda item: -item[1])
        ]

    def by_module(self, module: Ints, names: list[str]) -> list[ModuleKernels]:
        known = module != NONE
        is_fp32 = (self._kind != NONE) & np.isin(self._precision, [_PRECISIONS.index(p) for p in ("fp32", "tf32")])
        time = np.bincount(module[known], self.table.duration[known]).astype(float)
        fp32 = np.bincount(module[known], (self.table.duration * is_fp32)[known])
        return [
            ModuleKernels(
                name=names[row],
                device_ms=self._steps.ms_per_step(time[row]),
                fp32_ms=self._steps.ms_per_step(fp32[row]),
                share=time[row] / self.total,
            )
            for row in largest(time, MAX_MODULES)
        ]

    def backends(self) -> Backends:
        library_rnn = self._launched_in(_LIBRARY_RNN)
        native_rnn = self._launched_in(_RNN) & ~library_rnn
        native_conv = self._launched_in(_NATIVE_CONV)
        return Backends(
            conv=_backend(self._launched_in(_LIBRARY_CONV), native_conv),
            rnn=_backend(library_rnn, native_rnn),
            native_ms=self._steps.ms_per_step(self.table.duration[native_conv | native_rnn].sum()),
        )

    def _classify(self) -> Ints:
        kinds = [kernel_names.math_kind(name) for name in self.table.names]
        kind = np.array([_KINDS.index(kind) if kind else NONE for kind in kinds], dtype=int)[self.table.name]
        # Convolutions and RNNs often run as plain GEMMs, and only the operator tells.
        for operator_kind, pattern in _OPERATORS_OF_KIND.items():
            kind[(kind != NONE) & self._launched_in(pattern)] = _KINDS.index(operator_kind)
        return kind

    def _launched_in(self, operator: str) -> Mask:
        inside: Mask = Nesting(self._operators.only(operator)).around(self.calls) != NONE
        return inside


def _backend(library: Mask, native: Mask) -> Literal["library", "native", "mixed"] | None:
    if library.any():
        return "mixed" if native.any() else "library"
    return "native" if native.any() else None
