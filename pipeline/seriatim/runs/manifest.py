"""manifest.json: what a run was made from, how it was cut, and the hash of each file that it wrote."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, is_dataclass
from itertools import product
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from seriatim.errors import InputError, RunError
from seriatim.inputs.basis import product_labels
from seriatim.inputs.block import Block, defaults_used, unread_columns
from seriatim.inputs.provenance import INFORCE, SETTINGS
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.projection.chunks import Chunk
from seriatim.runs.folder import MANIFEST, Folder
from seriatim.runtime.environment import environment

FORMAT, FORMAT_VERSION = "seriatim-run", 2

METHOD_VERSION = 2
"""Of the methods by which reserves follow from cash flows. `verifying.METHOD_CHANGES` lists each change."""

SCENARIO_SETS = ("scenarios", "deterministic_scenarios")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    method_version: int = 1
    identity: str
    """Changes with any input, setting or formula."""
    projection: str
    """The part of the identity that every checkpoint depends on."""
    detail: bool
    policies: int
    scenarios: int
    cells: int
    settings: dict[str, Any]
    segments: dict[str, SegmentBasis]
    inputs: list[dict[str, str]]
    products: dict[str, dict[str, str]]
    environment: dict[str, str]
    control_totals: dict[str, dict[str, int | float]]
    cut_short: dict[str, dict[str, int | float]]
    """The control totals of the rows whose cover outlasts the projection."""
    defaults_used: dict[str, dict[str, bool | float | str]]
    unread_columns: list[str]
    notes: list[str]
    execution: dict[str, int]
    chunks: list[Chunk]
    files: dict[str, str] = field(default_factory=dict)
    """Empty until the run has finished."""
    policy_digest: str = ""
    """Of the rows of policy_reserves.parquet, in any order."""
    left_out: dict[str, int | float] = field(default_factory=dict)
    """The control totals of the rows that `where` left out."""
    illustrative: list[str] = field(default_factory=list)
    """The sets of scenarios whose values showed that they are not the NAIC's."""

    @property
    def generated(self) -> list[str]:
        """The sets of scenarios that are illustrative, by their values or by their settings."""
        return self.illustrative or [
            key for key in SCENARIO_SETS if "generator" in (self.settings[key] or {})
        ]

    def to_json(self) -> bytes:
        return as_json(self)

    def differences(self, other: "Manifest") -> list[str]:
        """In a user's words, what another run has that is not as in this one."""
        ours, theirs = self._ingredients(), other._ingredients()
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)] or ["assumptions"]

    def _ingredients(self) -> dict[str, Any]:
        hashes: dict[str, list[str]] = {}
        for file in self.inputs:
            hashes.setdefault(file["role"], []).append(file["sha256"])
        hashes.pop(SETTINGS, None)
        settings = json.loads(as_json(self.settings))
        for scenarios, key in product(SCENARIO_SETS, ("path", "curve")):
            (settings[scenarios] or {}).pop(key, None)  # a file that has only moved is the same file
        return {
            **{f"the contents of {role}": found for role, found in hashes.items()},
            **{
                f"the settings for {key}": value
                for key, value in settings.items()
                if key not in ("mortality_tables", "age_tables")
            },
            "the settings for segments": self.segments,
            "the detail option": self.detail,
            "product code": {name: code["sha256"] for name, code in self.products.items()},
            "the version of seriatim": self.environment["code"],
        }


def describe(block: Block, projection: str, detail: bool) -> Manifest:
    """Return the manifest of a run of this block, as yet without its chunks."""
    valuation, basis = block.valuation, block.basis
    inputs = [
        {"role": file.role, "location": storage.redact(file.location), "sha256": file.sha256}
        for file in block.files
    ]
    for file, extract in zip(
        [file for file in inputs if file["role"] == INFORCE], block.extracts, strict=True
    ):
        file["location"] = file["location"] if extract.part.origin else "frame"
    inputs += [_array("mortality_tables", name, rates) for name, rates in block.rates.items()]
    for role, scenarios in zip(SCENARIO_SETS, (block.scenarios, block.deterministic_scenarios), strict=True):
        arrays = {"ids": scenarios.ids, **scenarios.series} if scenarios else {}
        inputs += [_array(role, name, values) for name, values in arrays.items()]
    labels, used = product_labels(basis.products), sorted({i for _, i in block.survey.plans})
    segments = {name: asdict(segment) for name, segment in block.segments.items()}
    hashes = [file["sha256"] for file in inputs if file["role"] != SETTINGS]
    readers = [
        (extract.names, extract.codes, asdict(extract.reader) | {"file": ""}) for extract in block.extracts
    ]
    outputs, deterministic = [detail, valuation.policy_reserves], valuation.deterministic_scenarios
    rows_kept = [valuation.where, valuation.keep_columns, block.left_out]
    return Manifest(
        method_version=METHOD_VERSION,
        identity=sha256(
            as_json(
                [
                    projection,
                    METHOD_VERSION,
                    outputs,
                    segments,
                    hashes,
                    readers,
                    valuation.format.model_dump(),
                    rows_kept,
                ]
            )
        ),
        projection=projection,
        detail=detail,
        policies=block.survey.rows,
        scenarios=len(block.scenarios.ids),
        cells=0,
        settings={
            **valuation.model_dump(
                mode="json",
                include={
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
                },
            ),
            "format": valuation.format.model_dump(mode="json", exclude_defaults=True),
            "scenarios": valuation.scenarios.describe(),
            "deterministic_scenarios": deterministic and deterministic.describe(),
            "mortality_tables": _sources(valuation.mortality_tables),
            "age_tables": _sources(valuation.age_tables),
            "plans": {
                plan.name: {
                    "product": None if plan.product is None else labels[plan.product],
                    "segment": plan.segment,
                }
                | plan.values
                for plan in basis.plans
            },
        },
        segments=block.segments,
        inputs=inputs,
        products={
            labels[i]: {
                "sha256": sha256(as_json(basis.products[i])),
                "source": block.catalogue.sources[i],
            }
            for i in used
        },
        environment=environment(),
        control_totals=block.survey.control_totals(),
        cut_short=block.survey.control_totals(cut_short_only=True),
        left_out=block.left_out,
        defaults_used=defaults_used(block),
        unread_columns=unread_columns(block),
        notes=block.notes,
        illustrative=[key for key in SCENARIO_SETS if (found := getattr(block, key)) and found.illustrative],
        execution={},
        chunks=[],
    )


def parse_manifest(content: bytes, folder: Folder) -> Manifest | None:
    """None if it is some other program's file of that name."""
    if FORMAT.encode() not in content:
        return None
    try:
        fields = json.loads(content)
        if fields["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release of seriatim. Upgrade to open it.")
        if fields["format_version"] == 1:
            for chunk in fields["chunks"]:
                chunk["spans"] = [[chunk["part"], chunk["offset"], chunk["rows"]]]
        return TypeAdapter(Manifest).validate_python(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{folder}/{MANIFEST} is damaged: {str(error).splitlines()[0]}") from None


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=1, default=_plain).encode() + b"\n"


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def _plain(value: Any) -> object:
    """`asdict` would first copy everything inside a dataclass."""
    return (
        {name: getattr(value, name) for name in value.__dataclass_fields__}
        if is_dataclass(type(value))
        else str(value)
    )


def _sources(tables: dict[str, Any]) -> dict[str, str]:
    return {
        name: storage.redact(str(source)) if isinstance(source, str | int | os.PathLike) else "frame"
        for name, source in tables.items()
    }


def _array(role: str, name: str, values: Any) -> dict[str, str]:
    """Values as they were used, which covers frames, SOA tables and generated scenarios."""
    content = np.ascontiguousarray(values, "<f8").data
    return {"role": role, "location": f"{name}, as used", "sha256": sha256(content)}
