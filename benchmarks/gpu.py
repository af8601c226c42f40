"""Time the CUDA back end. This needs a GPU, NumPy, Numba, CuPy and JAX, but none of Seriatim's pipeline.

    PYTHONPATH=kernels python benchmarks/gpu.py [annuities] [term] [jax] [--scale 0.1]

annuities  1,000,000 variable annuities with lifetime withdrawals, for 30 years.
term       lifelib's BasicTerm_ME on 100,000,000 rows. It is checked against NumPy on a sample.
jax        The annuities, and then the same in JAX on the same GPU, with its fastest settings of those tried.

Model points, mortality and scenarios are synthetic. All arithmetic is in float64. The time in kernels is
measured by CUDA events. The wall time adds preparing the arrays, transfers, and gathering the totals. JAX is
timed with its inputs already on the device. Nobody is charged for compiling.
"""

import argparse
import itertools
import os
import platform
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import cupy
import numba
import numpy as np

import gpu_blocks
from gpu_blocks import MORTALITY, Block, Policies
from seriatim_kernels.backends.cuda.kernel import CudaBackend, Projection
from seriatim_kernels.ir.measures import NET_CASHFLOW

ANNUITIES, TERM_ROWS = 1_000_000, 100_000_000
TERM_ROWS_AT_ONCE = 2**22  # The process then holds about 1.3 GB.
SAMPLE_ROWS = 10_000
TRIAL_POLICIES = 50_000  # JAX tries each of its settings on about this many.
AGREEMENT = 1e-9


class Stopwatch:
    """The back end, with the cells and the seconds of the blocks that it has timed."""

    def __init__(self, sample: Block) -> None:
        """Project the sample without timing it. That compiles the kernels, and checks them on the CPU."""
        self._backend = CudaBackend()
        self.cells, self.wall, self.by_kernel = 0, 0.0, defaultdict[str, float](float)
        self.of_sample = self._net_cashflow(sample)

    @property
    def in_kernels(self) -> float:
        return sum(self.by_kernel.values())

    def project(self, block: Block) -> np.ndarray:
        """Return the block's net cash flow by month and scenario, and add to the times."""
        launch, launches = Projection.launch, []

        def between_events(projection: Projection, name: str, *arguments: Any) -> None:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            launch(projection, name, *arguments)
            end.record()
            launches.append((name, start, end))

        with patch.object(Projection, "launch", between_events):
            started = time.perf_counter()
            cash = self._net_cashflow(block)
            self.wall += time.perf_counter() - started
        for name, start, end in launches:
            end.synchronize()
            self.by_kernel[name] += cupy.cuda.get_elapsed_time(start, end) / 1000
        self.cells += block.cells
        return cash

    def report(self) -> None:
        show("Cells projected", f"{self.cells:,}")
        for name, seconds in self.by_kernel.items():
            show(f"Seconds in {name}", f"{seconds:.3f}")
        show("Seconds in kernels", f"{self.in_kernels:.3f}")
        show("Seconds of wall time", f"{self.wall:.3f}")
        show("Cells a second, in kernels", f"{self.cells / self.in_kernels:.3g}")
        show("Cells a second, by wall time", f"{self.cells / self.wall:.3g}")

    def _net_cashflow(self, block: Block) -> np.ndarray:
        return self._backend.project(*block, [NET_CASHFLOW])[NET_CASHFLOW].floats()


def show(label: str, value: str = "") -> None:
    print(f"{label:56}{value:>18}".rstrip(), flush=True)


def require_agreement(peer: str, theirs: np.ndarray, ours: np.ndarray) -> None:
    gap = np.abs(theirs - ours).max() / np.abs(ours).max()
    show(f"{peer} differs by", f"{gap:.0e}")
    if not gap < AGREEMENT:
        raise SystemExit(f"{peer} does not agree with Seriatim.")


def show_machine() -> None:
    runtime = cupy.cuda.runtime
    try:
        gpu = runtime.getDeviceProperties(0)
    except runtime.CUDARuntimeError as error:
        raise SystemExit(f"This machine has no GPU that CuPy can use ({error}).") from None
    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    show(f"{gpu['name'].decode()}, compute capability {gpu['major']}.{gpu['minor']}")
    show(f"CUDA driver {runtime.driverGetVersion()}, runtime {runtime.runtimeGetVersion()}, NVRTC {nvrtc}")
    libraries = (f"{each.__name__} {each.__version__}" for each in (cupy, np, numba))
    show(f"Python {platform.python_version()}, {', '.join(libraries)}")


def annuities(block: Block) -> tuple[Stopwatch, np.ndarray]:
    show(f"\nLifetime withdrawals: {block.rows.count:,} policies, {block.scenarios:,} scenarios, 30 years")
    watch = Stopwatch(block.head(SAMPLE_ROWS))
    cash = watch.project(block)
    watch.report()
    return watch, cash


def term(count: int) -> None:
    show(f"\nlifelib's BasicTerm_ME: {count:,} synthetic rows, each projected only while it is in force")
    random = np.random.default_rng(1)
    sample = gpu_blocks.term_policies(min(count, SAMPLE_ROWS), random)
    block = gpu_blocks.term_block(sample)
    watch = Stopwatch(block)
    require_agreement("NumPy", gpu_blocks.term_in_numpy(sample, block.rows.months), watch.of_sample)
    for done in range(0, count, TERM_ROWS_AT_ONCE):
        policies = gpu_blocks.term_policies(min(count - done, TERM_ROWS_AT_ONCE), random)
        watch.project(gpu_blocks.term_block(policies))
    watch.report()


def in_jax(
    policies: Policies, returns: np.ndarray, settings: Sequence[tuple], ours: Stopwatch, cash: np.ndarray
) -> None:
    """Time JAX with each twelfth root. Each setting is a batch size, and a number of months to unroll."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # It would take three quarters of the GPU's memory.
    import jax

    from baselines.guarantees_jax import time_withdrawals
    from baselines.roots import by_polynomial, by_power

    if jax.default_backend() == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise SystemExit("JAX has found no GPU. Install jax[cuda13], or set JAX_PLATFORMS=cpu.")
    for name, root in {"a polynomial": by_polynomial, "a true power": by_power}.items():
        show(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}, with {name} for the twelfth root")
        trials = {}
        for at_once, unroll in settings:
            whole_batches = max(TRIAL_POLICIES // at_once, 1) * at_once
            some = {key: column[:whole_batches] for key, column in policies.items()}
            _, seconds = time_withdrawals(some, MORTALITY, returns, root, at_once, unroll)
            trials[at_once, unroll] = seconds * len(policies["duration"]) / len(some["duration"])
            label = f"Seconds estimated for batches of {at_once:,}, unrolled by {unroll}"
            show(label, f"{trials[at_once, unroll]:.3f}")
        theirs, seconds = time_withdrawals(policies, MORTALITY, returns, root, *min(trials, key=trials.get))
        require_agreement("JAX", theirs, cash)
        show("Seconds with the best of those", f"{seconds:.3f}")
        show("Multiple of Seriatim's time in kernels", f"{seconds / ours.in_kernels:.2f}")
        show("Multiple of Seriatim's wall time", f"{seconds / ours.wall:.2f}")


def main() -> None:
    known = ["annuities", "term", "jax"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", nargs="*", metavar="|".join(known), default=known)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--scenarios", type=int, default=1000, help="of the annuities")
    parser.add_argument("--batch", type=int, nargs="+", default=[1000, 5000, 25_000], help="sizes for JAX")
    parser.add_argument("--unroll", type=int, nargs="+", default=[1, 4], help="months that JAX may fuse")
    options = parser.parse_args()
    if unknown := set(options.work).difference(known):
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}")
    if min(round(ANNUITIES * options.scale), options.scenarios, *options.batch, *options.unroll) < 1:
        parser.error("every size must be at least 1")

    show_machine()
    random = np.random.default_rng(1)
    returns = gpu_blocks.fund_returns(options.scenarios, random)
    policies = gpu_blocks.annuity_policies(round(ANNUITIES * options.scale), random)
    if "annuities" in options.work or "jax" in options.work:
        ours, cash = annuities(gpu_blocks.annuity_block(policies, returns))
    if "term" in options.work:
        term(round(TERM_ROWS * options.scale))
    if "jax" in options.work:  # It comes last, since it takes longest.
        in_jax(policies, returns, list(itertools.product(options.batch, options.unroll)), ours, cash)


if __name__ == "__main__":
    main()
