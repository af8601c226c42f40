"""The NAIC's Generator of Economic Scenarios (GOES), by the header of Conning's 2022 field-test files."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from seriatim.errors import InputError
from seriatim.inputs.scenarios.by_row import Columns, ScenarioTable
from seriatim.inputs.scenarios.source import MAX_YEARS, Scenarios

GOES_KEYS: Columns = {"scenario": ("scen",), "month": ("time",)}
PAR_YIELD = re.compile(r"us_treasury_(\d+)_(m|y)(?:onth|ear)_yield_coupon")

# So that one in-force file serves for GOES and for the Academy generator.
ACADEMY_NAMES = {
    "us": "large_cap",
    "intl": "international_diversified_equity",
    "small": "small_cap",
    "aggr": "aggressive_equity",
    "money": "money_market",
    "itgvt": "int_govt_bonds",
    "ltcorp": "long_inv_corp_bonds",
    "fixed": "diversified_fixed_income",
    "balanced": "diversified_balanced_allocation",
}


def goes_columns(header: list[str]) -> Columns:
    """Yields are the par ("Coupon") yields. A fund's return is its price return plus its income."""
    columns = dict(GOES_KEYS)
    for column in header:
        if tenor := PAR_YIELD.fullmatch(column):
            columns[f"ust_{tenor[1]}{tenor[2]}"] = (column,)
        elif column.endswith("_price") and f"{(fund := column.removesuffix('_price'))}_income" in header:
            columns[fund] = (column, f"{fund}_income")
    return columns | {short: columns[fund] for short, fund in ACADEMY_NAMES.items() if fund in columns}


class GoesTable(ScenarioTable):
    def _check_step(self, last_month: int) -> None:
        if 0 < last_month <= MAX_YEARS and self._settings.step is None:
            raise InputError(
                f"{self.name}: TIME ends at {last_month}, so it could count years or months. "
                'If it counts months, set step = "monthly" under [scenarios]; if not, use the monthly file'
            )

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        read_as = "".join(f" {name} is {' + '.join(self._columns[name])}." for name in needs)
        note = (
            "The units of GOES files are unconfirmed: yields are read as bond-equivalent decimals, "
            f"and returns as decimals for the month.{read_as}"
        )
        return replace(super()._read(needs, funds), notes=(note,))
