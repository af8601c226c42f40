"""Run only the passes of Numba that a kernel needs, which spares it much of the full pipeline's time.

Kernels are generated, so they have no closures, `with` blocks or exceptions, and they allocate nothing whose
references must be counted. LLVM optimises them just as it otherwise would.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from numba.core import typed_passes, untyped_passes
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import PassManager

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    typed_passes.NopythonTypeInference,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class KernelCompiler(CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        pipeline = PassManager("kernel")
        for each in _PASSES:
            pipeline.add_pass(each)
        pipeline.finalize()
        # Numba tries these in turn. Only the second can type a variable that is a number and later a vector,
        # as one that follows from a second life's age may be when policies are in the lanes.
        return [pipeline, DefaultPassBuilder.define_nopython_pipeline(self.state)]


njit: Callable[..., Callable[[Any], Any]] = partial(
    numba.njit, pipeline_class=KernelCompiler, error_model="numpy", no_cfunc_wrapper=True, _nrt=False
)
"""Kernels use NumPy's error model, so division by zero gives infinity or NaN, which the totals catch."""
