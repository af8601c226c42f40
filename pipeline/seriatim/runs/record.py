"""The record of a run: the inputs and totals that its folder keeps.

With these, a run can be reserved, traced or projected again, wherever its folder has moved.
"""

import contextlib
import copy
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.inputs.block import INFORCE, Block
from seriatim.inputs.inforce.extract import Extract, batches_of
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.io.files import locate, reading
from seriatim.projection.chunks import Chunk
from seriatim.projection.model import Model
from seriatim.projection.totals import NET, Totals, TotalsByBasis, from_parquet
from seriatim.runs import schema
from seriatim.runs.folder import (
    BASIS,
    DETERMINISTIC_SCENARIOS,
    FILED_TOTALS,
    MANIFEST,
    MORTALITY,
    SCENARIOS,
    SUMMARY,
    TOTALS,
    Folder,
    inforce_copy,
)
from seriatim.runs.manifest import parse_manifest
from seriatim.runs.migration import upgrade_file, upgrade_summary
from seriatim.runs.schema import Manifest, StoredBasis, StoredInforceFile, sha256


class Record:
    """A run's manifest and the files that it lists. Each is read, and its hash checked, when first needed."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def amended(self, **changes: Any) -> Self:
        """Return the same files under a manifest with these changes, which are not written anywhere."""
        record = copy.copy(self)
        record.manifest = replace(self.manifest, **changes)
        return record

    def read(self, name: str) -> bytes:
        """Return one of the run's files, in the current format."""
        content = self.folder.read(name)
        if problem := self.damage(name, content):
            raise RunError(f"{self.folder}/{problem}")
        return upgrade_file(name, content or b"", self.manifest)

    def damage(self, name: str, content: bytes | None) -> str | None:
        """Return what is wrong with a file as it was read from the folder, if anything is."""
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
        return Model.of(self._basis.load(), schema.load_rates(self.table(MORTALITY)), self.scenarios)

    @cached_property
    def scenarios(self) -> Scenarios:
        return schema.load_scenarios(self.table(SCENARIOS))

    @cached_property
    def deterministic_scenarios(self) -> Scenarios | None:
        is_kept = DETERMINISTIC_SCENARIOS in self.manifest.files
        return schema.load_scenarios(self.table(DETERMINISTIC_SCENARIOS)) if is_kept else None

    @cached_property
    def totals_by_basis(self) -> TotalsByBasis:
        return from_parquet(self.read(TOTALS))

    @property
    def totals(self) -> Totals:
        """These are the totals net of reinsurance."""
        return self.totals_by_basis[NET]

    @cached_property
    def filed_totals(self) -> TotalsByBasis:
        """These are the cash flows on the deterministic scenarios and the net premium reserves, if any."""
        return from_parquet(self.read(FILED_TOTALS)) if FILED_TOTALS in self.manifest.files else {NET: {}}

    def extracts(self, inforce: storage.Location | None = None) -> list[Extract]:
        """Return the in-force's files: the run's own copy of each that was converted, or else the user's.

        `inforce` says where the user's files are, if they have moved.
        """
        offered, extracts = _by_hash(inforce), []
        for position, file in enumerate(self._basis.inforce):
            if file.converted:
                path = _find(file.name, [self.folder.location_of(file.path)], self.manifest.files[file.path])
            else:
                path = self._original(position, offered)
            extracts.append(file.model_copy(update={"path": path}).load())
        return extracts

    def originals(self, inforce: storage.Location | None = None) -> list[str]:
        """Return where the user's own in-force files are now. The in-force must not have been a frame."""
        offered = _by_hash(inforce)
        return [self._original(position, offered) for position in range(len(self._basis.inforce))]

    def find_policy(self, policy_id: str, inforce: storage.Location | None = None) -> pl.DataFrame | None:
        """Return the in-force's row that has this id, if there is one."""
        wanted = pl.col("policy_id") == pl.lit(str(policy_id).strip())
        matches = (batch.filter(wanted) for batch in batches_of(self.extracts(inforce)))
        return next((match for match in matches if len(match)), None)

    @cached_property
    def _basis(self) -> StoredBasis:
        return StoredBasis(**json.loads(self.read(BASIS)))

    @cached_property
    def _inforce_hashes(self) -> list[str]:
        return [file["sha256"] for file in self.manifest.inputs if file["role"] == INFORCE]

    def _original(self, position: int, offered: Mapping[str, str] | None) -> str:
        """Find a user's file among those offered, or else in its place beside the run, or where it was."""
        file, expected = self._basis.inforce[position], self._inforce_hashes[position]
        if offered is not None:
            if expected not in offered:
                raise _another_inforce(next(iter(offered.values())), file.name)
            return offered[expected]
        path, written_to = file.origin or file.path, self._basis.written_to
        places = [path]
        if not any(map(storage.is_remote, (path, written_to, self.folder.location))):
            with contextlib.suppress(ValueError):  # On Windows, no relative path leads to another drive.
                relative = os.path.relpath(path, written_to)
                places.insert(0, os.path.normpath(Path(self.folder.location, relative)))
        return _find(file.name, places, expected)


def open_record(folder: Folder) -> tuple[Record, dict[str, Any]]:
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
    return Record(folder, manifest), upgrade_summary(summary, manifest)


def keep_inputs(block: Block, folder: Folder) -> dict[str, str]:
    """Write a block's inputs into the folder, without any credentials, and return the hash of each file."""
    hashes, inforce = {}, []
    for position, file in enumerate(map(StoredInforceFile.of, block.extracts)):
        path = inforce_copy(position) if file.converted else storage.redact(file.path)
        if file.converted:
            folder.copy_in(path, file.path)
            hashes[path] = storage.sha256(file.path)
        name, origin = storage.redact(file.name), file.origin and storage.redact(file.origin)
        inforce.append(file.model_copy(update={"name": name, "path": path, "origin": origin}))
    contents = {
        BASIS: schema.to_json(StoredBasis.of(block.basis, inforce, str(folder))),
        MORTALITY: schema.store_rates(block.rates),
        SCENARIOS: schema.store_scenarios(block.scenarios),
    }
    if block.deterministic_scenarios:
        contents[DETERMINISTIC_SCENARIOS] = schema.store_scenarios(block.deterministic_scenarios)
    for name, content in contents.items():
        folder.write(name, content)
        hashes[name] = sha256(content)
    return hashes


def _find(name: str, places: Sequence[str], expected: str) -> str:
    """Return the first of these places that holds a file with the expected hash."""
    existing = list(filter(_exists, dict.fromkeys(places)))
    if not existing:
        raise InputError(f"The in-force is no longer at {places[-1]}. Say where it is now with --inforce.")
    for place in existing:
        if _hash(place) == expected:
            return place
    raise _another_inforce(existing[0], name)


def _another_inforce(location: str, name: str) -> RunError:
    return RunError(f"{storage.redact(location)} differs from the in-force that was valued, {name}.")


def _by_hash(inforce: storage.Location | None) -> dict[str, str] | None:
    return {_hash(file.location): file.location for file in locate(inforce)} if inforce else None


def _exists(location: str) -> bool:
    with reading(location):
        filesystem, path = storage.resolve(location)
        return bool(filesystem.exists(path))


def _hash(location: str) -> str:
    with reading(location):
        return storage.sha256(location)
