"""The inputs that a run keeps, so that it can be reserved, traced or projected again after a move."""

import contextlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from seriatim.errors import InputError, RunError
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import Extract, batches_of
from seriatim.inputs.provenance import INFORCE
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.io.files import locate, reading
from seriatim.io.parts import Part
from seriatim.projection.chunks import Chunk
from seriatim.projection.model import Model
from seriatim.projection.totals import NET, Totals, TotalsByBasis, from_parquet
from seriatim.runs.folder import (
    BASIS,
    DETERMINISTIC_SCENARIOS,
    FILED_TOTALS,
    MORTALITY,
    SCENARIOS,
    TOTALS,
    Folder,
)
from seriatim.runs.manifest import Manifest, as_json, sha256


def locate_inforce(
    extracts: Sequence[Extract],
    folder: Folder,
    written_to: str,
    manifest: Manifest,
    inforce: storage.Location | None,
) -> list[Extract]:
    """Return the extracts, each pointing at the run's own copy or at the user's file, wherever it is now."""
    offered = _offered(inforce)
    found = []
    for extract, expected in zip(extracts, _original_hashes(manifest), strict=True):
        part = extract.part
        if part.converted:
            place = _matching(part.name, [folder.location_of(part.path)], manifest.files[part.path])
        else:
            place = _original(part, expected, folder, written_to, offered)
        found.append(replace(extract, part=replace(part, path=place)))
    return found


def locate_originals(
    parts: Sequence[Part],
    folder: Folder,
    written_to: str,
    manifest: Manifest,
    inforce: storage.Location | None,
) -> list[str]:
    """Return where the user's own files are now."""
    offered = _offered(inforce)
    return [
        _original(part, expected, folder, written_to, offered)
        for part, expected in zip(parts, _original_hashes(manifest), strict=True)
    ]


def _original(
    part: Part, expected: str, folder: Folder, written_to: str, offered: Mapping[str, str] | None
) -> str:
    """Look among the files offered, if any; else where it was relative to the run, and then where it was."""
    if offered is not None:
        if expected not in offered:
            where = storage.redact(next(iter(offered.values())))
            raise RunError(f"{where} differs from the in-force that was valued, {part.name}.")
        return offered[expected]
    places = [path := part.origin or part.path]
    if not (folder.is_remote or storage.is_remote(path) or storage.is_remote(written_to)):
        with contextlib.suppress(ValueError):  # on Windows, no relative path leads to another drive or share
            places.insert(0, os.path.normpath(Path(folder.location, os.path.relpath(path, written_to))))
    return _matching(part.name, places, expected)


def _matching(name: str, places: Sequence[str], expected: str) -> str:
    existing = [place for place in dict.fromkeys(places) if _exists(place)]
    if not existing:
        raise InputError(f"The in-force is no longer at {places[-1]}. Say where it is now with --inforce.")
    if (place := next((place for place in existing if _hash(place) == expected), None)) is None:
        raise RunError(f"{storage.redact(existing[0])} differs from the in-force that was valued, {name}.")
    return place


def _offered(inforce: storage.Location | None) -> dict[str, str] | None:
    return {_hash(file.location): file.location for file in locate(inforce)} if inforce else None


def _original_hashes(manifest: Manifest) -> list[str]:
    return [file["sha256"] for file in manifest.inputs if file["role"] == INFORCE]


def _exists(location: str) -> bool:
    with reading(location):
        filesystem, path = storage.resolve(location)
        return bool(filesystem.exists(path))


def _hash(location: str) -> str:
    with reading(location):
        return storage.sha256(location)


@dataclass(frozen=True)
class _Settings:
    basis: Basis
    extracts: list[Extract]
    folder: str
    """Where the run was written, so that an in-force that moved with it can be found."""


def keep_inputs(block: Block, folder: Folder) -> dict[str, str]:
    """Write them into the folder, and give their hashes."""
    hashes, extracts = {}, []
    for position, extract in enumerate(block.extracts):
        part = extract.part
        path = f"inputs/inforce_{position:06d}.parquet" if part.converted else storage.redact(part.path)
        if part.converted:
            folder.copy_in(path, part.path)
            hashes[path] = storage.sha256(part.path)
        name, origin = storage.redact(part.name), part.origin and storage.redact(part.origin)
        part = replace(part, name=name, path=path, origin=origin)
        extracts.append(replace(extract, part=part, reader=replace(extract.reader, file=name)))
    contents = {
        BASIS: as_json(_Settings(block.basis, extracts, str(folder))),
        MORTALITY: parquet(_rates_frame(block.rates)),
        SCENARIOS: parquet(_scenarios_frame(block.scenarios)),
    }
    if block.deterministic_scenarios:
        contents[DETERMINISTIC_SCENARIOS] = parquet(_scenarios_frame(block.deterministic_scenarios))
    for name, content in contents.items():
        folder.write(name, content)
        hashes[name] = sha256(content)
    return hashes


class Record:
    """A finished run's files, each checked against its hash when it is first needed."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def read(self, name: str) -> bytes:
        content = self.folder.read(name)
        if content is None or sha256(content) != self.manifest.files.get(name):
            problem = "is missing" if content is None else "differs from its hash in the manifest"
            raise RunError(f"{self.folder}/{name} {problem}.")
        return content

    def table(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(io.BytesIO(self.read(name)))

    @property
    def segments(self) -> dict[str, SegmentBasis]:
        return self.manifest.segments

    @property
    def chunks(self) -> list[Chunk]:
        return self.manifest.chunks

    @cached_property
    def totals_by_basis(self) -> TotalsByBasis:
        return from_parquet(self.read(TOTALS))

    @property
    def totals(self) -> Totals:
        """The totals net of reinsurance."""
        return self.totals_by_basis[NET]

    @cached_property
    def scenarios(self) -> Scenarios:
        return _scenarios_in(self.table(SCENARIOS))

    @cached_property
    def filed_totals(self) -> TotalsByBasis:
        """Cash flows on the deterministic scenarios, and net premium reserves, if either was asked for."""
        return from_parquet(self.read(FILED_TOTALS)) if FILED_TOTALS in self.manifest.files else {NET: {}}

    @cached_property
    def deterministic_scenarios(self) -> Scenarios | None:
        kept = DETERMINISTIC_SCENARIOS in self.manifest.files
        return _scenarios_in(self.table(DETERMINISTIC_SCENARIOS)) if kept else None

    @cached_property
    def model(self) -> Model:
        rates = {
            str(name): rows["q"].to_numpy().reshape(rows["age"].n_unique(), -1)
            for (name,), rows in self.table(MORTALITY).group_by("table", maintain_order=True)
        }
        return Model.of(self._settings.basis, rates, self.scenarios)

    def extracts(self, inforce: storage.Location | None = None) -> list[Extract]:
        """The in-force's files: kept here if we converted them, and else wherever they are now."""
        return locate_inforce(
            self._settings.extracts, self.folder, self._settings.folder, self.manifest, inforce
        )

    def find_policy(self, policy_id: str, inforce: storage.Location | None = None) -> pl.DataFrame | None:
        """Return the in-force's row that has this id, if there is one."""
        wanted = pl.col("policy_id") == pl.lit(str(policy_id).strip())
        matches = (batch.filter(wanted) for batch in batches_of(self.extracts(inforce)))
        return next((match for match in matches if len(match)), None)

    def originals(self, inforce: storage.Location | None = None) -> list[str]:
        """Return where the files that the in-force was read from are now. It must not have been a frame."""
        parts = [extract.part for extract in self._settings.extracts]
        return locate_originals(parts, self.folder, self._settings.folder, self.manifest, inforce)

    @cached_property
    def _settings(self) -> _Settings:
        return TypeAdapter(_Settings).validate_python(json.loads(self.read(BASIS)))


def parquet(table: pl.DataFrame) -> bytes:
    stream = io.BytesIO()
    table.write_parquet(stream, compression="lz4")
    return stream.getvalue()


def _rates_frame(rates: Rates) -> pl.DataFrame:
    tables = [
        pl.DataFrame(schema={"table": pl.String, "age": pl.Int64, "policy_year": pl.Int64, "q": pl.Float64})
    ]
    for name, q in rates.items():
        age, year = np.indices(q.shape).reshape(2, -1)
        policy_year = pl.Series(year + 1).scatter(np.flatnonzero(year + 1 == q.shape[1]), None)
        tables.append(pl.DataFrame({"table": name, "age": age, "policy_year": policy_year, "q": q.ravel()}))
    return pl.concat(tables)


def _scenarios_frame(scenarios: Scenarios) -> pl.DataFrame:
    months, count = max(map(len, scenarios.series.values()), default=1), len(scenarios.ids)
    series = [
        pl.Series(name, values.ravel()).extend_constant(None, (months - len(values)) * count)
        for name, values in scenarios.series.items()
    ]
    month = np.repeat(np.arange(months, dtype=np.int16), count)
    return pl.DataFrame({"scenario": np.tile(scenarios.ids, months), "month": month}).hstack(series)


def _scenarios_in(table: pl.DataFrame) -> Scenarios:
    ids = table.filter(month=0)["scenario"].to_numpy()
    series = {column.name: column.drop_nulls().to_numpy().reshape(-1, len(ids)) for column in table[:, 2:]}
    return Scenarios(ids, series)
