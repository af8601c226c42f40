"""What a folder already holds, and what a new command may do with it."""

import contextlib
import io
import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from seriatim.errors import InputError, RunError
from seriatim.inputs.block import Block
from seriatim.inputs.provenance import INFORCE
from seriatim.io.faults import FAULT_SCHEMA
from seriatim.io.writing import file_identity, has_header
from seriatim.projection.totals import labels_of
from seriatim.runs.folder import (
    BASIS,
    CASHFLOWS,
    CHECKPOINT,
    DETERMINISTIC_SCENARIOS,
    FILED_TOTALS,
    MANIFEST,
    MORTALITY,
    POLICY_RESERVES,
    REJECTS,
    RESERVES,
    SCENARIOS,
    SUMMARY,
    TOTALS,
    Folder,
    counts_as_empty,
    is_draft,
)
from seriatim.runs.manifest import FORMAT, Manifest, as_json, parse_manifest, sha256
from seriatim.runs.run import Run, open_record, open_run

_ALWAYS_WRITTEN = (MANIFEST, SUMMARY, RESERVES, TOTALS, BASIS, MORTALITY, SCENARIOS)

_KEPT_INFORCE = re.compile(r"inputs/inforce_\d{6,}\.parquet")

_FIRST_WORDS = f'{{"format":"{FORMAT}"'.encode()


def earlier_run(folder: Folder, overwrite: bool) -> Manifest | None:
    """Return the manifest of the run that the folder holds, if any. A folder of other things is refused."""
    folder = folder.current()
    names = folder.names()
    if counts_as_empty(names):
        return None
    if manifest := _manifest_in(folder):
        return manifest
    content = folder.read(MANIFEST) or b""
    checkpoints = list(filter(CHECKPOINT.fullmatch, names))[:3]
    if not b"".join(content[:64].split()).startswith(_FIRST_WORDS) and not any(
        labels_of(folder.read(name) or b"") for name in checkpoints
    ):
        raise InputError(
            f"{folder} holds files that are not a run's ({', '.join(names[:3])}). Choose an empty folder."
        )
    if not overwrite:
        raise InputError(
            f"{folder}/{MANIFEST} is {'damaged' if MANIFEST in names else 'missing'}, so the run there "
            "cannot be resumed. Give --overwrite to replace it, or choose another folder."
        )
    return None


def require_same(wanted: Manifest, earlier: Manifest, folder: Folder) -> None:
    if wanted.identity != earlier.identity:
        raise InputError(
            f"{folder} holds a run that differs in {', '.join(wanted.differences(earlier))}. Choose another "
            "folder, or give --overwrite to replace it, which keeps the checkpoints that are still valid."
        )


def already_finished(wanted: Manifest, folder: Folder) -> Run | None:
    """The folder's run if it is whole. Its record of how it was made stands; only the chunk counts change."""
    try:
        record, summary = open_record(folder)
        files = record.manifest.files
        if as_json(record.manifest.settings) != as_json(wanted.settings) or any(
            sha256(content or b"") != expected
            for content, expected in zip(folder.read_each(list(files)), files.values(), strict=True)
        ):
            return None
        run = open_run(folder.location)
    except RunError:
        return None
    # No hash covers the summary, so its figures are worked out again.
    total = len(run.manifest.chunks)
    run = replace(run, chunks={"total": total, "computed": 0, "reused": total})
    if summary | {"chunks": run.chunks} != Run.reserved(record.manifest, record, run.chunks).summary():
        return None
    folder.write(SUMMARY, as_json(json.loads(folder.read(SUMMARY) or b"") | {"chunks": run.chunks}))
    return run


class Takeover:
    """Making a folder a new run's, without harm to a finished run that is there or to the user's files.

    Beside a finished run, the new one is written to an inner folder, and takes its place only when it is
    whole. Otherwise it is written in place. Nothing is touched until the first result has come.
    """

    def __init__(self, folder: Folder, earlier: Manifest | None) -> None:
        self._folder, self._names = folder, folder.names()
        self._owned = _run_files(earlier, self._names)
        self.working, self.layout = folder, earlier
        """Where the run is written, and the manifest whose chunks it may take over."""
        self.sources = {folder: self._owned}
        """The folders that may hold valid checkpoints, with their files."""
        self._in_the_way = self._owned
        if SUMMARY in self._names:
            self.working = folder.replacement()
            self.layout, self._in_the_way = _manifest_in(self.working) or earlier, self.working.names()
            self.sources[self.working] = self._in_the_way
        self._once, self._begun = threading.Lock(), False

    def require_harmless(self, manifest: Manifest, block: Block) -> None:
        """Refuse a run that would replace one of its own inputs, or a file that no run wrote."""
        folder, inputs = self._folder, {file_identity(file.location) for file in block.files}
        for name in self._owned:
            if file_identity(folder.location_of(name)) in inputs:
                raise InputError(
                    f"{folder}/{name} is an input of this valuation, and would be lost with the run that it "
                    "belongs to. Copy it elsewhere, or choose another folder."
                )
        converted = [number for number, extract in enumerate(block.extracts) if extract.part.converted]
        if taken := sorted(_planned_files(manifest, converted).intersection(self._names) - {*self._owned}):
            raise InputError(
                f"{folder}/{taken[0]} is not in the manifest of the run there, so it may be your own, and "
                "the new run would replace it. Move it, or choose another folder."
            )

    def stale(self, kept: Mapping[str, Folder]) -> list[str]:
        """Return the files that will be removed before anything is written, if these checkpoints are kept."""
        return [name for name in self._in_the_way if name != MANIFEST and kept.get(name) is not self.working]

    def begin(self, manifest: Manifest, kept: Mapping[str, Folder]) -> None:
        """Clear the way and record the plan. Only the first call does anything."""
        with self._once:
            if not self._begun:
                self.working.remove(self.stale(kept))
                self.working.write(MANIFEST, manifest.to_json())
                self._begun = True

    def gather(self, kept: Mapping[str, Folder]) -> None:
        """Bring the checkpoints that are kept from the finished run into its replacement."""
        self.working.copy_from(self._folder, [name for name in kept if kept[name] is not self.working])


def publish(folder: Folder) -> None:
    """Move a whole replacement into the old run's place. A command that is killed meanwhile loses neither."""
    new = folder.replacement()
    if (manifest := _manifest_in(new)) is None or not new.has(SUMMARY):
        return
    old = _run_files(_manifest_in(folder), folder.names())
    folder.remove([SUMMARY])  # from here on, readers turn to the replacement
    folder.remove(name for name in old if name != MANIFEST)
    folder.copy_from(new, list(manifest.files))
    for name in (MANIFEST, SUMMARY):
        folder.copy_in(name, new.location_of(name))
    folder.remove_replacement()


def tidy(folder: Folder) -> None:
    """Remove what earlier commands left beside a finished run. A file that is open elsewhere may stay."""
    with contextlib.suppress(RunError):
        folder.remove_replacement()
        folder.remove(filter(is_draft, folder.names()))
        if (rejects := folder.read(REJECTS)) and has_header(FAULT_SCHEMA)(io.BytesIO(rejects)):
            folder.remove([REJECTS])


def _manifest_in(folder: Folder) -> Manifest | None:
    content = folder.read(MANIFEST) or b""
    with contextlib.suppress(RunError):
        return parse_manifest(content, folder)
    return None


def _run_files(manifest: Manifest | None, names: Sequence[str]) -> list[str]:
    """Return those of a folder's files that its run wrote. None stands for a manifest that is damaged."""
    if manifest is None:
        numbered = {name for name in names if CHECKPOINT.fullmatch(name) or _KEPT_INFORCE.fullmatch(name)}
        own = {*_ALWAYS_WRITTEN, FILED_TOTALS, DETERMINISTIC_SCENARIOS, *numbered}
    elif manifest.files:
        own = {MANIFEST, SUMMARY, *manifest.files}
    else:
        own = _planned_files(manifest, range(sum(file["role"] == INFORCE for file in manifest.inputs)))
    return [name for name in names if name in own]


def _planned_files(manifest: Manifest, converted: Iterable[int]) -> set[str]:
    is_filed = any(segment.has_npr or segment.reserving_category for segment in manifest.segments.values())
    optional = {
        CASHFLOWS: manifest.detail,
        POLICY_RESERVES: manifest.settings["policy_reserves"],
        FILED_TOTALS: is_filed or manifest.settings["deterministic_scenarios"],
        DETERMINISTIC_SCENARIOS: manifest.settings["deterministic_scenarios"],
    }
    return {
        *_ALWAYS_WRITTEN,
        *(name for name, is_written in optional.items() if is_written),
        *(chunk.file for chunk in manifest.chunks),
        *(f"inputs/inforce_{number:06d}.parquet" for number in converted),
    }
