"""An example folder to edit, and its valuation."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seriatim.errors import InputError
from seriatim.examples import synthetic
from seriatim.io import storage
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.environment import Device
from seriatim.valuation import value

_DEMO_HEADING = b"# Seriatim demo"
_STATUTORY = "statutory.toml"


def demo(
    out: storage.Location = "seriatim-demo",
    *,
    detail: bool = False,
    overwrite: bool = True,
    chunk_rows: int | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Run:
    """Write the example into a folder, and value its statutory reserve into the subfolder `run`.

    Edits to an example that is already in `out` are kept. If its `statutory.toml` has been deleted,
    `valuation.toml` is valued alone. The other parameters are those of `value`.

    Examples:
        >>> seriatim.demo().statutory_reserve > 0  # doctest: +SKIP
        True
    """
    options: dict[str, Any] = locals() | {"out": Path(out, "run")}
    write_demo(out)
    return value(file_to_value(out), **options)


def file_to_value(out: storage.Location) -> Path:
    """Return the valuation file that `demo` values in an example folder."""
    return statutory if (statutory := Path(out, _STATUTORY)).exists() else Path(out, "valuation.toml")


def write_demo(out: storage.Location, scale: float = 1) -> Path:
    """Write the example's inputs, and return the path of `valuation.toml`.

    Beside that file is `statutory.toml`, which extends it with what a statutory reserve needs.

    Args:
        out: An empty folder, or one that holds the example already. Files that are there are kept.
        scale: A multiplier of the number of policies, which is 105,000 by default.

    Examples:
        >>> seriatim.write_demo("small-demo", scale=0.01).name
        'valuation.toml'
    """
    folder = Path(out)
    valuation = folder / "valuation.toml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (valuation.exists() and _DEMO_HEADING in valuation.read_bytes()):
            raise InputError(f"{folder} holds other files. Choose an empty folder for the demo.")
        # The statutory file fits only the valuation file that it came with.
        for name in ("curve.csv",) if valuation.exists() else ("valuation.toml", _STATUTORY, "curve.csv"):
            if not (folder / name).exists():
                (folder / name).write_bytes(files(__package__).joinpath(name).read_bytes())
        if not (folder / "inforce.parquet").exists():
            _demo_inforce(scale).write_parquet(folder / "inforce.parquet", row_group_size=50_000)
    except OSError as error:
        raise InputError(f"The demo cannot be written to {folder}: {error.strerror}.") from None
    return valuation


def _demo_inforce(scale: float) -> pl.DataFrame:
    random = np.random.default_rng(2026)
    blocks: dict[Callable[[int, np.random.Generator], pl.DataFrame], int] = {
        # VM-20's net premium reserve is for policies issued from 2017.
        partial(synthetic.term_policies, most_years_in_force=10): 100_000,
        partial(synthetic.variable_life_policies, least_years_in_force=10.1): 300,
        synthetic.annuity_policies: 2_000,
        synthetic.universal_life_policies: 150,
        synthetic.income_policies: 200,
        synthetic.fixed_annuity_policies: 200,
        synthetic.payout_policies: 900,
        synthetic.return_of_premium_policies: 900,
        synthetic.whole_life_policies: 150,
        synthetic.indexed_life_policies: 100,
        synthetic.indexed_annuity_policies: 100,
    }
    frames = [make(max(1, round(rows * scale)), random) for make, rows in blocks.items()]
    return synthetic.with_formula_reserves(pl.concat(frames, how="diagonal"))
