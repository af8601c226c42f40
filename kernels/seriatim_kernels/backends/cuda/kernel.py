"""Implement `Backend` with CUDA, which totals on a GPU and leaves each policy's figures to the CPU.

Those figures are sums of floats, whose bits would depend on how the threads divide the scenarios.
"""

import math
import pickle
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from seriatim_kernels.backends import DeviceError, EventError, NotFiniteError
from seriatim_kernels.backends.cpu import kernel as cpu
from seriatim_kernels.backends.cuda.arithmetic import OPTIONS
from seriatim_kernels.backends.cuda.codegen import MOST_ROWS, THREADS, Program, write_program
from seriatim_kernels.exact import AMOUNTS_AT_ONCE, ExactSums, require_exact
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.interpreter import Pause, explain_failure
from seriatim_kernels.ir.measures import periods_of
from seriatim_kernels.ir.rows import Indices, Rows
from seriatim_kernels.ir.simplify import without_idle_adjustments

SAMPLE_ROWS = 32
"""Before a kernel's first results are used, it projects this many of the rows, and so does the CPU."""

TOLERANCE = 1e-10
"""To allow for rounding, the GPU's sample may differ from the CPU's by this share of the largest total."""

ROWS_AT_ONCE = 2**19
"""A launch takes at most this many rows, so that the sum of their fine limbs fits in 63 bits."""

CELLS_AT_ONCE, BYTES_AT_ONCE = 10**10, 2**30
"""A launch covers at most this many rows times months times scenarios, and takes about this much memory."""

FEWEST_COLUMNS = 1024
"""Copies give the totals about this many columns or more, so that threads seldom add to the same one."""

_THIS_PROCESS = uuid.uuid4().hex
_on_the_device = threading.Lock()  # Threads take turns, so that the device holds the arrays of only one.


class CudaBackend:
    """This back end uses its process's GPU, which is the first that CUDA lets it see."""

    weighted_sums = staticmethod(cpu.weighted_sums)
    sums_by_policy_year = staticmethod(cpu.sums_by_policy_year)
    trace = staticmethod(cpu.trace)

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}  # These are compiled, and have agreed with the CPU.
        self._compiling = threading.Lock()

    def project(
        self,
        formulas: Formulas,
        rows: Rows,
        scenarios: int,
        measures: Sequence[str],
        pause: Pause = lambda: None,
    ) -> dict[str, ExactSums]:
        program = _written(pickle.dumps(formulas), rows.shared, tuple(measures))
        rows.check_bounds(formulas, program.layout)
        # CuPy keeps compiled code on disk under the hash of its source, which a comment changes.
        source = program.source if rows.use_cache else f"// {_THIS_PROCESS}\n{program.source}"
        with _explaining_failures() as cupy:
            with self._compiling:
                if source not in self._modules:
                    module = cupy.RawModule(code=source, options=OPTIONS)
                    _require_agreement(Projection(cupy, module, program, formulas, scenarios, measures), rows)
                    self._modules[source] = module
            projection = Projection(cupy, self._modules[source], program, formulas, scenarios, measures)
            return projection.totals(rows, pause)


@dataclass(frozen=True)
class Projection:
    """A projection launches one product's compiled kernels on the GPU, and gathers their exact totals."""

    cupy: Any
    module: Any
    program: Program
    formulas: Formulas
    scenarios: int
    measures: Sequence[str]

    @property
    def width(self) -> int:
        """This many scenarios are projected, since formulas that read none need only one."""
        return self.scenarios if self.program.layout.reads_scenarios else 1

    def totals(self, rows: Rows, pause: Pause) -> dict[str, ExactSums]:
        """Project the rows on the device, in as many launches as its memory and the limbs need."""
        cupy, months, width = self.cupy, rows.months, self.width
        lengths = periods_of(self.formulas, self.measures, months)
        starts = np.cumsum([0, *lengths.values()], dtype=np.int64)
        periods, slots = int(starts[-1]), self.program.opening_slots + months * self.program.monthly_slots
        row_bytes = 8 * slots + 16 * periods * width / AMOUNTS_AT_ONCE
        at_once = min(ROWS_AT_ONCE, CELLS_AT_ONCE // ((months + 12) * width), BYTES_AT_ONCE // row_bytes)
        launches = np.array_split(_alike_together(rows), math.ceil(rows.count / max(at_once, 1)))
        *packed, by_calendar_year = rows.packed(self.program.layout)

        sums = ExactSums.zeros(periods, width)
        pause()
        with _on_the_device:
            market = cupy.zeros((len(rows.series), months + 1, width), np.float64)
            for position, series in enumerate(rows.series):
                market[position, : len(series)] = cupy.asarray(series[: months + 1, :width])
            arrays = [*(cupy.asarray(each, order="C") for each in packed), market, cupy.asarray(starts)]
            for some in launches:
                pause()
                totals, failed = self._project(some, [months, by_calendar_year], arrays, periods, slots)
                if len(at_fault := some[cupy.asnumpy(failed)]):
                    raise explain_failure(self.formulas, rows, int(at_fault.min()), np.arange(width))
                # A sum of integers wraps round unnoticed, so one of floats shows whether it fits.
                require_exact(cupy.asnumpy(totals[:, 0].sum(axis=1, dtype=np.float64)))
                sums += ExactSums(*cupy.asnumpy(totals.sum(axis=2)).swapaxes(0, 1))
        places = dict(zip(lengths, map(slice, starts, starts[1:]), strict=True))
        return {name: ExactSums(sums.coarse[each], sums.fine[each]) for name, each in places.items()}

    def launch(self, name: str, threads: int, arguments: Sequence[Any]) -> None:
        self.module.get_function(name)((math.ceil(threads / THREADS),), (THREADS,), tuple(arguments))

    def _project(
        self, some: Indices, constants: Sequence[int], arrays: Sequence[Any], periods: int, slots: int
    ) -> tuple[Any, Any]:
        """Return these rows' totals by period, limb, copy and scenario, and whether each row failed."""
        cupy, count = self.cupy, len(some)
        # Threads take the copies in turn, so none of them receives more amounts than it can hold.
        fewest = math.ceil(count / (AMOUNTS_AT_ONCE - MOST_ROWS))
        copies = max(fewest, min(FEWEST_COLUMNS // self.width, count))
        totals = cupy.zeros((periods, 2, copies, self.width), np.int64)
        order, failed = cupy.asarray(some, np.int32), cupy.zeros(count, np.bool_)
        hoisted = cupy.empty(count * slots, np.float64)
        for name, rows_in_a_thread in self.program.rows_in_a_thread.items():
            width = self.width if name == "by_scenario" else 1
            sizes = map(np.int32, [count, width, copies * self.width, *constants])
            threads = math.ceil(count / rows_in_a_thread) * width
            self.launch(name, threads, [*sizes, order, *arrays, hoisted, totals, failed])
        return totals, failed


def _alike_together(rows: Rows) -> Indices:
    """Order the rows by their anniversary and last month, so that neighbouring threads keep in step."""
    key = rows.cover["duration"] % 12 * (rows.months + 1) + rows.cover["stop_month"]
    return np.argsort(np.broadcast_to(key.astype(np.uint16), rows.count), kind="stable")


def _require_agreement(projection: Projection, rows: Rows) -> None:
    """Raise a DeviceError unless the device gives the CPU's totals for some rows, including the longest."""
    by_length = np.argsort(np.broadcast_to(rows.cover["stop_month"], rows.count), kind="stable")
    chosen = np.sort(by_length[::-1][:: math.ceil(rows.count / SAMPLE_ROWS)])
    sample, formulas = rows.take(chosen), projection.formulas
    try:
        expected = cpu.project(formulas, sample, projection.scenarios, projection.measures)
    except (EventError, NotFiniteError) as error:
        error.row = int(chosen[error.row])
        raise
    try:
        found = projection.totals(sample, lambda: None)
        gap = max(np.abs(found[name].floats() - sums.floats()).max() for name, sums in expected.items())
    except (EventError, NotFiniteError, OverflowError):
        gap = math.inf
    if gap > TOLERANCE * max(1, *(np.abs(sums.floats()).max() for sums in expected.values())):
        raise DeviceError(
            f"the GPU does not agree with the CPU on a sample of product {formulas.name}: a total differs by "
            f"{gap:.3g}. Its results cannot be trusted, so use another GPU or the CPU."
        )


@contextmanager
def _explaining_failures() -> Iterator[Any]:
    """Yield CuPy, which is optional, and turn its errors into a DeviceError."""
    import cupy

    try:
        yield cupy
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise DeviceError(
            f"the GPU has too little free memory ({error}) Free some, give chunks fewer rows or scenarios, "
            "or leave out the detail."
        ) from None
    except (
        cupy.cuda.runtime.CUDARuntimeError,
        cupy.cuda.driver.CUDADriverError,
        cupy.cuda.compiler.CompileException,
    ) as error:
        raise DeviceError(f"CUDA reported {error}") from None


@lru_cache(maxsize=64)
def _written(pickled: bytes, shared: tuple[float | None, ...], measures: tuple[str, ...]) -> Program:
    """Return the program that would otherwise be written for each chunk. A pickle can be a key."""
    return write_program(without_idle_adjustments(pickle.loads(pickled), shared), measures)
