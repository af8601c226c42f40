"""Making the manifest of a new run, reading a stored one, and saying how two of them differ."""

import json
import os
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seriatim.errors import InputError, RunError
from seriatim.inputs.block import INFORCE, SETTINGS, Block, defaults_used, unread_columns
from seriatim.inputs.registry import product_labels
from seriatim.inputs.scenarios import Scenarios
from seriatim.io import storage
from seriatim.runs.folder import MANIFEST, Folder
from seriatim.runs.migration import upgrade_manifest
from seriatim.runs.schema import (
    FORMAT,
    FORMAT_VERSION,
    Manifest,
    StoredInforceFile,
    StoredProduct,
    StoredSegment,
    sha256,
    to_json,
)
from seriatim.runtime.environment import environment

METHOD_VERSION = 2
"""This numbers the methods by which reserves follow from cash flows. method_changes.py lists each change."""

_PLAIN_SETTINGS = {
    "valuation_date",
    "new_business",
    "projection_years",
    "policy_reserves",
    "close_tables",
    "where",
    "columns",
    "codes",
    "percent_columns",
    "keep_columns",
}


def describe(block: Block, projection: str, detail: bool) -> Manifest:
    """Return the manifest of a run of this block, as yet without chunks or files.

    `projection` is the identity of the block's model.
    """
    inputs, products = _inputs(block), block.basis.products
    labels, used = product_labels(products), sorted({position for _, position in block.survey.plans})
    return Manifest(
        method_version=METHOD_VERSION,
        identity=_identity(block, projection, detail, inputs),
        projection=projection,
        detail=detail,
        policies=block.survey.rows,
        scenarios=len(block.scenarios.ids),
        cells=0,
        settings=_settings(block),
        segments=block.segments,
        inputs=inputs,
        products={
            labels[position]: {
                "sha256": sha256(to_json(StoredProduct.of(products[position]))),
                "source": block.catalogue.recordings[position].source,
            }
            for position in used
        },
        environment=environment(),
        control_totals=block.survey.control_totals(),
        cut_short=block.survey.control_totals(cut_short_only=True),
        left_out=block.left_out,
        defaults_used=defaults_used(block),
        unread_columns=unread_columns(block),
        notes=block.notes,
        illustrative=[key for key, scenarios in _scenario_sets(block).items() if scenarios.illustrative],
        execution={},
        chunks=[],
        files={},
        policy_digest="",
    )


def parse_manifest(content: bytes, folder: Folder) -> Manifest | None:
    """Return the manifest, of any format so far, or None if it is another program's file of that name."""
    if FORMAT.encode() not in content:
        return None
    try:
        stored = json.loads(content)
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release of seriatim. Upgrade to open it.")
        return Manifest.from_json(upgrade_manifest(stored))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{folder}/{MANIFEST} is damaged: {str(error).splitlines()[0]}") from None


def differences(one: Manifest, other: Manifest) -> list[str]:
    """Return, in a user's words, what differs between the inputs of two runs."""
    ours, theirs = _comparable(one), _comparable(other)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)] or ["assumptions"]


def _comparable(manifest: Manifest) -> dict[str, Any]:
    """Return what a run was made from, without its locations, as a file that has moved is the same file."""
    hashes: dict[str, list[str]] = {}
    for file in manifest.inputs:
        if file["role"] != SETTINGS:
            hashes.setdefault(file["role"], []).append(file["sha256"])
    settings = json.loads(to_json(manifest.settings))
    del settings["mortality_tables"], settings["age_tables"]
    for scenario_set, key in product(("scenarios", "deterministic_scenarios"), ("path", "curve")):
        (settings[scenario_set] or {}).pop(key, None)
    return {
        **{f"the contents of {role}": found for role, found in hashes.items()},
        **{f"the settings for {key}": value for key, value in settings.items()},
        "the settings for segments": manifest.segments,
        "the detail option": manifest.detail,
        "product code": {name: code["sha256"] for name, code in manifest.products.items()},
        "the version of seriatim": manifest.environment["code"],
    }


def _identity(block: Block, projection: str, detail: bool, inputs: list[dict[str, str]]) -> str:
    """Return a hash of all that decides the run's results. Where its files are is no part of that."""
    valuation, files = block.valuation, map(StoredInforceFile.of, block.extracts)
    ingredients = [
        [projection, METHOD_VERSION, detail, valuation.policy_reserves],
        {name: StoredSegment.of(segment) for name, segment in block.segments.items()},
        [file["sha256"] for file in inputs if file["role"] != SETTINGS],
        [file.model_dump(exclude={"name", "path", "origin"}) for file in files],
        [valuation.format.model_dump(), valuation.where, valuation.keep_columns, block.left_out],
    ]
    return sha256(to_json(ingredients))


def _inputs(block: Block) -> list[dict[str, str]]:
    """Return the hash of each input file, and of each table and series, which may have had no file."""
    inputs = [
        {"role": file.role, "location": storage.redact(file.location), "sha256": file.sha256}
        for file in block.files
    ]
    inforce = [file for file in inputs if file["role"] == INFORCE]
    for file, extract in zip(inforce, block.extracts, strict=True):
        if extract.part.origin is None:
            file["location"] = "frame"

    arrays: dict[str, Mapping[str, ArrayLike]] = {"mortality_tables": block.rates}
    arrays |= {role: {"ids": each.ids, **each.series} for role, each in _scenario_sets(block).items()}
    for role, named in arrays.items():
        for name, values in named.items():
            digest = sha256(np.ascontiguousarray(values, "<f8").data)
            inputs.append({"role": role, "location": f"{name}, as used", "sha256": digest})
    return inputs


def _settings(block: Block) -> dict[str, Any]:
    """Return the settings under the keys of the valuation file, with no credentials or frames."""
    valuation, labels = block.valuation, product_labels(block.basis.products)
    deterministic = valuation.deterministic_scenarios
    return valuation.model_dump(mode="json", include=_PLAIN_SETTINGS) | {
        "format": valuation.format.model_dump(mode="json", exclude_defaults=True),
        "scenarios": valuation.scenarios.describe(),
        "deterministic_scenarios": deterministic and deterministic.describe(),
        "mortality_tables": _table_sources(valuation.mortality_tables),
        "age_tables": _table_sources(valuation.age_tables),
        "plans": {
            plan.name: {
                "product": None if plan.product is None else labels[plan.product],
                "segment": plan.segment,
                **plan.values,
            }
            for plan in block.basis.plans
        },
    }


def _scenario_sets(block: Block) -> dict[str, Scenarios]:
    sets = {"scenarios": block.scenarios, "deterministic_scenarios": block.deterministic_scenarios}
    return {key: scenarios for key, scenarios in sets.items() if scenarios}


def _table_sources(tables: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: storage.redact(str(source)) if isinstance(source, str | int | os.PathLike) else "frame"
        for name, source in tables.items()
    }
