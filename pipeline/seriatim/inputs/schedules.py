"""An assumption by policy year that is kept in a file: `lapse_rate = { file = "lapse.csv" }`."""

from collections.abc import Mapping
from typing import Any

from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import Kind, column_name, is_source, read_table
from seriatim.inputs.valuation import Valuation


def read_schedule(key: str, settings: Mapping[str, Any], valuation: Valuation, faults: Faults) -> list[float]:
    """The column's values for policy years 1, 2 and so on. The column is named like the key, by default."""
    if not is_source(settings.get("file")) or set(settings) - {"file", "column"}:
        raise InputError('a table in a file is written { file = "rates.csv", column = "name" }')
    column = column_name(settings.get("column", key))
    kinds = {"policy_year": Kind.NUMBER, column: Kind.NUMBER}
    file = settings["file"]
    table = read_table(file, kinds, label=key, required=kinds, faults=faults, format=valuation.format)
    values = []
    for year, row in enumerate(table.sort("policy_year", nulls_last=True).iter_rows(named=True), 1):
        where = f"{row['_file']}, row {row['_row']}"
        if row["policy_year"] != year:
            raise InputError(f"{where}: policy year {year} was expected; count from 1, with each year once")
        if row[column] is None:
            raise InputError(f"{where}: {column} has no number; fill it in, or end the table before this row")
        values.append(row[column])
    return values
