"""The inputs that a run keeps, so that it can be reserved, traced or projected again after a move."""

import io
import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from seriatim import storage
from seriatim.errors import RunError
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.scenarios import Scenarios
from seriatim.valuation.folder import (
    BASIS,
    DETERMINISTIC_SCENARIOS,
    FILED_TOTALS,
    MORTALITY,
    SCENARIOS,
    TOTALS,
    Folder,
)
from seriatim.valuation.manifest import Manifest, as_json, sha256
from seriatim.valuation.projection import Projection
from seriatim.valuation.totals import Totals, from_parquet
from seriatim.valuation.whereabouts import find_inforce, find_originals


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

    @cached_property
    def totals(self) -> Totals:
        return from_parquet(self.read(TOTALS))

    @cached_property
    def scenarios(self) -> Scenarios:
        return _scenarios_in(self.table(SCENARIOS))

    @cached_property
    def filed_totals(self) -> Totals:
        """Cash flows on the deterministic scenarios, and net premium reserves, if either was asked for."""
        return from_parquet(self.read(FILED_TOTALS)) if FILED_TOTALS in self.manifest.files else {}

    @cached_property
    def deterministic_scenarios(self) -> Scenarios | None:
        kept = DETERMINISTIC_SCENARIOS in self.manifest.files
        return _scenarios_in(self.table(DETERMINISTIC_SCENARIOS)) if kept else None

    @cached_property
    def projection(self) -> Projection:
        rates = {
            str(name): rows["q"].to_numpy().reshape(rows["age"].n_unique(), -1)
            for (name,), rows in self.table(MORTALITY).group_by("table", maintain_order=True)
        }
        return Projection.of(self._settings.basis, rates, self.scenarios)

    def extracts(self, inforce: storage.Location | None = None) -> list[Extract]:
        """The in-force's files: kept here if we converted them, and else wherever they are now."""
        return find_inforce(
            self._settings.extracts, self.folder, self._settings.folder, self.manifest, inforce
        )

    def originals(self, inforce: storage.Location | None = None) -> list[str]:
        """Return where the files that the in-force was read from are now. It must not have been a frame."""
        parts = [extract.part for extract in self._settings.extracts]
        return find_originals(parts, self.folder, self._settings.folder, self.manifest, inforce)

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
