"""The record of a run: its manifest, inputs and totals, as they are made from a block and opened again."""

import contextlib
import copy
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from seriatim.errors import InputError, RunError
from seriatim.inputs.block import INFORCE, SETTINGS, Block, defaults_used, unread_columns
from seriatim.inputs.inforce.extract import Extract, typed_batches
from seriatim.inputs.plans import product_labels
from seriatim.inputs.scenarios import Scenarios, ScenarioSettings
from seriatim.inputs.scenarios.curves import curve_frame
from seriatim.inputs.segments import SegmentBasis, with_indices
from seriatim.io import storage
from seriatim.io.files import locate, reading
from seriatim.projection.chunks import Chunk
from seriatim.projection.model import Model
from seriatim.projection.totals import NET, Totals, TotalsByBasis, from_parquet
from seriatim.runs import schema, stored_inputs
from seriatim.runs.folder import Folder
from seriatim.runs.migration import upgrade_file, upgrade_manifest, upgrade_summary
from seriatim.runs.schema import MANIFEST, SUMMARY, Manifest, sha256
from seriatim.runs.stored_inputs import StoredBasis, StoredInforceFile, StoredInputs
from seriatim.runtime.environment import Device, environment

METHOD_VERSION = 2
"""Each method by which reserves follow from cash flows has a number, and is in `audit.MethodChanges`."""


class RunRecord:
    """A run's manifest and the files that it lists. Each is read, and its hash checked, when first needed."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def amended(self, **changes: Any) -> Self:
        """Return the same files under a manifest with these changes, which are not written anywhere."""
        record = copy.copy(self)
        record.manifest = replace(self.manifest, **changes)
        return record

    def read(self, name: str) -> bytes:
        content = self.folder.read(name)
        if problem := self.damage(name, content):
            raise RunError(f"{self.folder}/{problem}")
        return upgrade_file(name, content or b"", self.manifest)

    def damage(self, name: str, content: bytes | None) -> str | None:
        if content is None:
            return f"{name} is missing."
        if sha256(content) != self.manifest.files.get(name):
            return f"{name} differs from its hash in the manifest."
        return None

    def table(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(io.BytesIO(self.read(name)))

    @property
    def segments(self) -> dict[str, SegmentBasis]:
        return self.manifest.segments

    @property
    def chunks(self) -> list[Chunk]:
        return self.manifest.chunks

    @cached_property
    def model(self) -> Model:
        is_kept = schema.ASSUMPTIONS in self.manifest.files
        tables = stored_inputs.load_assumptions(self.table(schema.ASSUMPTIONS)) if is_kept else {}
        basis = self._inputs.basis.with_tables(tables)
        return Model.of(basis, stored_inputs.load_rates(self.table(schema.MORTALITY)), self.scenarios)

    @cached_property
    def scenarios(self) -> Scenarios:
        scenarios = stored_inputs.load_scenarios(self.table(schema.SCENARIOS))
        if curve := self.manifest.curve:
            settings = ScenarioSettings(**self.manifest.settings["scenarios"] | {"curve": curve_frame(curve)})
            scenarios = replace(scenarios, generator=settings)
        return replace(scenarios, funds=tuple(sorted(with_indices(self._inputs.basis.funds, self.segments))))

    @cached_property
    def deterministic_scenarios(self) -> Scenarios | None:
        is_kept = schema.DETERMINISTIC_SCENARIOS in self.manifest.files
        return stored_inputs.load_scenarios(self.table(schema.DETERMINISTIC_SCENARIOS)) if is_kept else None

    @cached_property
    def totals_by_basis(self) -> TotalsByBasis:
        return from_parquet(self.read(schema.TOTALS))

    @property
    def totals(self) -> Totals:
        return self.totals_by_basis[NET]

    @cached_property
    def filed_totals(self) -> TotalsByBasis:
        """Return the cash flows on the deterministic scenarios and the net premium reserves, if any."""
        is_kept = schema.FILED_TOTALS in self.manifest.files
        return from_parquet(self.read(schema.FILED_TOTALS)) if is_kept else {NET: {}}

    def extracts(self, inforce: storage.Location | None = None) -> list[Extract]:
        """Return the run's copy of each in-force file, or else the user's, which may now be at `inforce`."""
        offered, extracts = _by_hash(inforce), []
        for file, expected in self._inforce_files():
            if file.converted:
                path = _find(file.name, [self.folder.location_of(file.path)], self.manifest.files[file.path])
            else:
                path = self._original(file, expected, offered)
            extracts.append(file.extract_at(path))
        return extracts

    def originals(self, inforce: storage.Location | None = None) -> list[str]:
        """Return where the user's own in-force files are now. The in-force must not have been a frame."""
        offered = _by_hash(inforce)
        return [self._original(file, expected, offered) for file, expected in self._inforce_files()]

    def find_policies(
        self, ids: Sequence[str], inforce: storage.Location | None = None
    ) -> dict[str, pl.DataFrame]:
        """Return the row of each of these ids that the in-force has. Reading stops once all are found."""
        found: dict[str, pl.DataFrame] = {}
        for batch in typed_batches(self.extracts(inforce)):
            found |= {
                row["policy_id"][0]: row
                for row in batch.filter(pl.col("policy_id").is_in(ids)).iter_slices(1)
            }
            if found.keys() >= set(ids):
                break
        return found

    def find_policy(self, policy_id: str, inforce: storage.Location | None = None) -> pl.DataFrame | None:
        return self.find_policies([wanted := str(policy_id).strip()], inforce).get(wanted)

    @cached_property
    def _inputs(self) -> StoredInputs:
        return StoredInputs(**json.loads(self.read(schema.BASIS)))

    def _inforce_files(self) -> Iterator[tuple[StoredInforceFile, str]]:
        hashes = [file["sha256"] for file in self.manifest.inputs if file["role"] == INFORCE]
        return zip(self._inputs.inforce, hashes, strict=True)

    def _original(self, file: StoredInforceFile, expected: str, offered: Mapping[str, str]) -> str:
        """Find a user's file among those offered, or else in its place beside the run, or where it was."""
        if offered:
            return offered.get(expected) or _find(file.name, [next(iter(offered.values()))], expected)
        path, written_to = file.origin or file.path, self._inputs.written_to
        places = [path]
        if not any(map(storage.is_remote, (path, written_to, self.folder.location))):
            with contextlib.suppress(ValueError):  # On Windows, no relative path leads to another drive.
                relative = os.path.relpath(path, written_to)
                places.insert(0, os.path.normpath(Path(self.folder.location, relative)))
        return _find(file.name, places, expected)


def open_record(folder: Folder) -> tuple[RunRecord, dict[str, Any]]:
    """Return a finished run's record, and the contents of its summary."""
    folder = folder.current()
    content, summary_content = folder.read(MANIFEST), folder.read(SUMMARY)
    if content is None and summary_content is None:
        raise InputError(f"{folder} holds no run: it has no {MANIFEST}.")
    if content is None:
        raise RunError(f"{folder}/{MANIFEST} is missing.")
    if (manifest := parse_manifest(content, folder)) is None:
        if b'"manifest_sha256"' in (summary_content or b""):
            raise RunError(f"{folder}/{MANIFEST} is damaged.")
        raise InputError(f"{folder} holds no run: its {MANIFEST} is another program's.")
    if summary_content is None:
        remedy = "Give the same command again to resume it."
        if manifest.format_version < schema.FORMAT_VERSION:
            remedy = "An earlier release began it, so value the block again with --overwrite."
        raise RunError(f"{folder} is unfinished: it has no {SUMMARY}. {remedy}")
    try:
        summary = json.loads(summary_content)
        manifest_hash = summary.pop("manifest_sha256")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise RunError(f"{folder}/{SUMMARY} is damaged.") from None
    if manifest_hash != sha256(content):
        raise RunError(f"{folder}/{MANIFEST} differs from its hash in {SUMMARY}.")
    return RunRecord(folder, manifest), upgrade_summary(summary, manifest)


def parse_manifest(content: bytes, folder: Folder) -> Manifest | None:
    """Return the manifest, of any format so far, or None if it is another program's file of that name."""
    if schema.FORMAT.encode() not in content:
        return None
    try:
        stored = json.loads(content)
        if stored["format_version"] > schema.FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release of seriatim. Upgrade to open it.")
        return Manifest.from_json(upgrade_manifest(stored))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{folder}/{MANIFEST} is damaged: {str(error).splitlines()[0]}") from None


def new_manifest(block: Block, projection: str, detail: bool, device: Device) -> Manifest:
    """Return the manifest, as yet without chunks, of a run whose model has the identity `projection`."""
    inputs, products = _input_hashes(block), StoredBasis.model_validate(block.basis).products
    labels, used = product_labels(block.basis.products), sorted({each for _, each in block.stats.plans})
    return Manifest(
        method_version=METHOD_VERSION,
        identity=_identity(block, projection, detail, inputs),
        projection=projection,
        detail=detail,
        policies=block.stats.rows,
        scenarios=len(block.scenarios.ids),
        settings=_settings(block),
        segments=block.segments,
        inputs=inputs,
        products={
            labels[position]: {
                "sha256": sha256(schema.to_json(products[position])),
                "source": block.registry.recordings[position].source,
            }
            for position in used
        },
        environment=environment(),
        device=device,
        control_totals=block.stats.control_totals(),
        cut_short=block.stats.control_totals(cut_short_only=True),
        left_out=block.left_out,
        defaults_used=defaults_used(block),
        unread_columns=unread_columns(block),
        notes=block.notes,
        curve=tuple(block.scenarios.generator.curve.rows()) if block.scenarios.generator else (),
        illustrative=[key for key, scenarios in _scenario_sets(block).items() if scenarios.illustrative]
        + [INFORCE] * block.is_compressed,
    )


def keep_inputs(block: Block, folder: Folder) -> dict[str, str]:
    """Write a block's inputs into the folder, without any credentials, and return the hash of each file."""
    hashes, inforce, basis = {}, [], StoredBasis.model_validate(block.basis)
    for position, file in enumerate(map(StoredInforceFile.of, block.extracts)):
        path = schema.INFORCE_COPY.format(position) if file.converted else storage.redact(file.path)
        if file.converted:
            folder.copy_in(path, file.path)
            hashes[path] = storage.sha256(file.path)
        name, origin = storage.redact(file.name), file.origin and storage.redact(file.origin)
        inforce.append(file.model_copy(update={"name": name, "path": path, "origin": origin}))
    inputs = StoredInputs(basis=basis, inforce=inforce, written_to=str(folder))
    contents = {
        schema.BASIS: schema.to_json(inputs),
        schema.MORTALITY: stored_inputs.store_rates(block.rates),
        schema.SCENARIOS: stored_inputs.store_scenarios(block.scenarios),
    }
    if tables := block.basis.assumption_tables:
        contents[schema.ASSUMPTIONS] = stored_inputs.store_assumptions(tables)
    if block.deterministic_scenarios:
        contents[schema.DETERMINISTIC_SCENARIOS] = stored_inputs.store_scenarios(
            block.deterministic_scenarios
        )
    for name, content in contents.items():
        folder.write(name, content)
        hashes[name] = sha256(content)
    return hashes


def _identity(block: Block, projection: str, detail: bool, inputs: list[dict[str, str]]) -> str:
    """Return a hash of all that decides the run's results. Where its files are is no part of that."""
    valuation, files = block.valuation, map(StoredInforceFile.of, block.extracts)
    ingredients = [
        [projection, METHOD_VERSION, detail, valuation.allocates],
        {name: schema.StoredSegment.model_validate(each) for name, each in block.segments.items()},
        [file["sha256"] for file in inputs if file["role"] != SETTINGS],
        [file.model_dump(exclude={"name", "path", "origin"}) for file in files],
        [valuation.format.model_dump(), valuation.where, valuation.keep_columns, block.left_out],
        valuation.capital and valuation.capital.model_dump(),
    ]
    return sha256(schema.to_json(ingredients))


def _input_hashes(block: Block) -> list[dict[str, str]]:
    """Return the hash of each input file, and of each table and series, which may have had no file."""
    inputs, is_frame = [], block.extracts[0].part.origin is None
    for file in block.files:
        location = "frame" if is_frame and file.role == INFORCE else storage.redact(file.location)
        inputs.append({"role": file.role, "location": location, "sha256": file.sha256})
    for table in block.basis.assumption_tables:
        inputs.append(
            {"role": schema.ASSUMPTION_TABLE, "location": f"{table.source}, as used", "sha256": table.digest}
        )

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
    deterministic, plans = valuation.deterministic_scenarios, {}
    for plan in block.basis.plans:
        label = None if plan.product is None else labels[plan.product]
        plans[plan.name] = {"product": label, "segment": plan.segment, **plan.plain_values}
    settings = {
        "format": valuation.format.model_dump(mode="json", exclude_defaults=True),
        "scenarios": valuation.scenarios.describe(),
        "deterministic_scenarios": deterministic and deterministic.describe(),
        "mortality_tables": {name: _source_name(each) for name, each in valuation.mortality_tables.items()},
        "age_tables": {name: _source_name(each) for name, each in valuation.age_tables.items()},
        "plans": plans,
    }
    return (
        valuation.model_dump(mode="json", exclude={"inforce", "segments", "naic_tables", *settings})
        | settings
    )


def _scenario_sets(block: Block) -> dict[str, Scenarios]:
    sets = {"scenarios": block.scenarios, "deterministic_scenarios": block.deterministic_scenarios}
    return {key: scenarios for key, scenarios in sets.items() if scenarios}


def _source_name(source: object) -> str:
    return storage.redact(source) if isinstance(source, str | int | os.PathLike) else "frame"


def _find(name: str, places: Sequence[str], expected: str) -> str:
    others = []
    for place in dict.fromkeys(places):
        with reading(place):
            filesystem, path = storage.resolve(place)
            if filesystem.exists(path):
                if storage.sha256(place) == expected:
                    return place
                others.append(place)
    if others:
        raise RunError(f"{storage.redact(others[0])} differs from the in-force that was valued, {name}.")
    raise InputError(f"The in-force is no longer at {places[-1]}. Say where it is now with --inforce.")


def _by_hash(inforce: storage.Location | None) -> dict[str, str]:
    with reading(str(inforce)):
        return {storage.sha256(file.location): file.location for file in locate(inforce)} if inforce else {}
