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
from seriatim.valuation import value

_FIRST_WORDS = b"# Seriatim demo"


def demo(out: storage.Location = "seriatim-demo", **options: Any) -> Run:
    """Write the example into `out`, keeping any edits that are there, and value it into `out`/run."""
    options.setdefault("overwrite", True)
    return value(write_demo(out), Path(out, "run"), **options)


def write_demo(out: storage.Location, scale: float = 1) -> Path:
    """The path of the example's valuation file. `scale` multiplies its number of policies."""
    folder = Path(out)
    valuation = folder / "valuation.toml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (valuation.exists() and _FIRST_WORDS in valuation.read_bytes()):
            raise InputError(f"{folder} holds other files. Choose an empty folder for the demo.")
        for name in ("valuation.toml", "curve.csv"):
            if not (folder / name).exists():
                (folder / name).write_bytes(files(__package__).joinpath(name).read_bytes())
        if not (folder / "inforce.parquet").exists():
            demo_inforce(scale).write_parquet(folder / "inforce.parquet", row_group_size=50_000)
    except OSError as error:
        raise InputError(f"The demo cannot be written to {folder}: {error.strerror}.") from None
    return valuation


def demo_inforce(scale: float = 1) -> pl.DataFrame:
    random = np.random.default_rng(2026)
    blocks: dict[Callable[[int, np.random.Generator], pl.DataFrame], int] = {
        # VM-20's net premium reserve is for policies issued from 2017.
        partial(synthetic.term_policies, most_years_in_force=10): 100_000,
        synthetic.variable_life_policies: 1_500,
        synthetic.annuity_policies: 10_000,
        synthetic.universal_life_policies: 600,
        synthetic.income_policies: 800,
        synthetic.fixed_annuity_policies: 800,
        synthetic.payout_policies: 10_000,
    }
    return pl.concat(
        [make(max(1, round(rows * scale)), random) for make, rows in blocks.items()], how="diagonal"
    )
