"""Reading run folders of format 1, which the first release wrote.

Each file is upgraded in memory, after its hash is checked, so the rest of the code knows only the current
format. The names and values here describe the past: none may come from the engine, whose defaults move on.
"""

import io
import json
from typing import Any

import polars as pl

from seriatim.runs.schema import BASIS, CHECKPOINT, FILED_TOTALS, TOTALS, Manifest, to_parquet

Json = dict[str, Any]

# Every product had the same cash flows, and the engine knew an input's role by its key.
_CASH_FLOWS = {
    "premiums": {"sign": 1, "timing": "start", "role": "gross premium"},
    "death_benefits": {"sign": -1, "timing": "start", "role": "death benefit"},
    "surrender_benefits": {"sign": -1, "timing": "start", "role": "survival benefit"},
    "maturity_benefits": {"sign": -1, "timing": "start", "role": "survival benefit"},
    "expenses": {"sign": -1, "timing": "start", "role": "expense"},
    "commissions": {"sign": -1, "timing": "start", "role": "expense"},
}
_ROLES = {
    "lapse_rate": "lapse rate",
    "post_level.lapse_rate": "lapse rate",
    "shadow.lapse_rate": "lapse rate",
    "ratchet.base": "benefit base",
    "rollup.base": "benefit base",
    "glwb.base": "lifetime income",
    "payment": "lifetime income",
    "shadow.account": "secondary guarantee",
    "post_level.premium_rates": "current premium rates",
    "post_level.guaranteed_premium_rates": "guaranteed premium rates",
    "post_level.level_years": "level period",
    "post_level.shock_lapse": "shock lapse",
    "post_level.keep_profit": "keep post-level profit",
    "post_level.interest": "post-level interest",
}


def upgrade_manifest(stored: Json) -> Json:
    """Return the contents of manifest.json with the current keys. Its `format_version` stays as it is."""
    if stored["format_version"] != 1:
        return stored
    for chunk in stored["chunks"]:  # A chunk held the rows of only one file.
        chunk["spans"] = [[chunk.pop("part"), chunk.pop("offset"), chunk["rows"]]]
    settings = stored["settings"]
    scenario_sets = {key: settings[key] or {} for key in ("scenarios", "deterministic_scenarios")}
    return stored | {
        "method_version": 1,
        "settings": settings | {"close_tables": [], "where": None, "statutory": False, "capital": None},
        "left_out": {},
        "illustrative": [key for key, source in scenario_sets.items() if "generator" in source],
    }


def upgrade_summary(stored: Json, manifest: Manifest) -> Json:
    if manifest.format_version != 1:
        return stored
    return {"defaults_used": manifest.defaults_used} | manifest.qualifications() | stored


def upgrade_file(name: str, content: bytes, manifest: Manifest) -> bytes:
    if manifest.format_version != 1:
        return content
    if name == BASIS:
        return json.dumps(_inputs(**json.loads(content))).encode()
    if name in (TOTALS, FILED_TOTALS) or CHECKPOINT.fullmatch(name):
        return to_parquet(_totals(pl.read_parquet(io.BytesIO(content))))
    return content


def _totals(table: pl.DataFrame) -> pl.DataFrame:
    """Move the basis to a column of its own. It was a prefix of the measure, unless it was the net one."""
    prefix, measure = "^(ceded|gross)_", pl.col("measure").str
    return table.with_columns(measure.replace(prefix, ""), basis=measure.extract(prefix).fill_null("net"))


def _inputs(basis: Json, extracts: list[Json], folder: str) -> Json:
    for plan in basis["plans"]:
        del plan["sound"]
        plan["declined"] = []
    basis |= {"products": [_product(**product) for product in basis["products"]], "standards": None}
    return {"basis": basis, "inforce": [_inforce_file(**each) for each in extracts], "written_to": folder}


def _product(steps: list[Any], inputs: dict[str, Json], **product: Any) -> Json:
    phases = {key: product[key] for key in ("opening", "monthly", "maturity") if product[key]}
    added = {"percent_from": None, "adjustment": False, "invested_in": None}
    return product | {
        "nodes": steps,
        "inputs": {key: rules | added | {"role": _ROLES.get(key)} for key, rules in inputs.items()},
        "cash_flows": _CASH_FLOWS,
        "outputs": [],
        **{key: phase | {"checks": []} for key, phase in phases.items()},
    }


def _inforce_file(part: Json, reader: Json, **extract: Any) -> Json:
    del part["separator"], reader["file"]
    nothing_left_out = {"source_columns": part["columns"], "left_out": {}}
    return part | reader | extract | nothing_left_out | {"needs_arrow": False, "dates_from_1904": False}
