"""The folder that a run is written to: what it already holds, and how the new run takes its place."""

import contextlib
import io
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from posixpath import basename
from typing import Any

from seriatim.errors import InputError, RunError
from seriatim.inputs.block import INFORCE, SETTINGS, Block
from seriatim.io import storage
from seriatim.io.faults import FAULT_SCHEMA
from seriatim.io.writing import DRAFT, file_identity, has_header
from seriatim.projection.chunks import format_bytes
from seriatim.projection.totals import Totals, labels_of
from seriatim.runs import schema
from seriatim.runs.folder import LOCK, REPLACEMENT, Folder, locked
from seriatim.runs.record import open_record, parse_manifest
from seriatim.runs.run import Run, reserve, result_tables
from seriatim.runs.schema import CHECKPOINT, MANIFEST, REJECTS, SUMMARY, Manifest, sha256, to_json
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.standards.filing import stores_filed_totals

_KEPT_INPUTS = (schema.BASIS, schema.MORTALITY, schema.SCENARIOS)
_ALWAYS_WRITTEN = (MANIFEST, SUMMARY, schema.RESERVES, schema.TOTALS, *_KEPT_INPUTS)
_NUMBERED = re.compile(r"(chunks/chunk|inputs/inforce)_\d{6,}\.parquet")
_MANIFEST_START = f'{{"format":"{schema.FORMAT}"'.encode()
_LEFTOVER = re.compile(rf"{DRAFT.pattern}|\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.~lock\..*#|~\$.*")
"""A killed command, a file browser or a spreadsheet leaves such files in a folder that counts as empty."""


@contextlib.asynccontextmanager
async def open_destination(out: storage.Location | None, overwrite: bool) -> AsyncIterator["Destination"]:
    """Lock a folder for a run, or refuse it. Without `out`, the folder is a temporary one."""
    folder = Folder(out)
    await to_daemon_thread(_earlier_run, folder, overwrite)  # A refusal must not leave a lock behind.
    async with locked(folder):
        yield await to_daemon_thread(Destination, folder, overwrite)
        await to_daemon_thread(_tidy, folder)


class Destination:
    """A folder that receives a new run, without harm to a finished run there or to the user's own files.

    Beside a finished run, the new one is written to an inner folder, and takes its place only when it is
    whole. Otherwise it is written in place. Nothing is changed until `begin`.
    """

    def __init__(self, folder: Folder, overwrite: bool) -> None:
        if folder.current() is not folder:
            _publish(folder)
        self.folder, self._overwrite = folder, overwrite
        self._earlier, self._names = _earlier_run(folder, overwrite), folder.names()
        self.working, self.plan = folder, self._earlier
        """The run is built in `working`, where checkpoints of the chunks in `plan` may be already."""
        self.sources = {folder: _run_files(self._earlier, self._names)}
        """These are the files that earlier runs wrote in each folder, among which checkpoints are sought."""
        if SUMMARY in self._names:
            self.working = folder.replacement()
            self.plan = _manifest_in(self.working) or self._earlier
            self.sources[self.working] = self.working.names()

    @property
    def must_match(self) -> bool:
        """The new run must be the one that the folder holds, unless the user allowed overwriting."""
        return self._earlier is not None and not self._overwrite

    def finished_run(self, wanted: Manifest) -> Run | None:
        """Return the folder's run if it is the one wanted and is whole. Refuse a run of other inputs."""
        if self._earlier is None or self._overwrite:
            return None
        if wanted.identity != self._earlier.identity:
            ours, theirs = _comparable(wanted), _comparable(self._earlier)
            differences = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
            raise InputError(
                f"{self.folder} holds a run that differs in {', '.join(differences) or 'assumptions'}. "
                "Choose another folder, or give --overwrite to replace it, which keeps the checkpoints that "
                "are still valid."
            )
        return _undamaged_run(self.folder, wanted)

    def require_harmless(self, manifest: Manifest, block: Block) -> None:
        """Refuse a run that would replace one of its own inputs, or a file that no run wrote."""
        folder, inputs = self.folder, {file_identity(file.location) for file in block.files}
        for name in self.sources[folder]:
            if file_identity(folder.location_of(name)) in inputs:
                raise InputError(
                    f"{folder}/{name} is an input of this valuation, and would be lost with the run that it "
                    "belongs to. Copy it elsewhere, or choose another folder."
                )
        converted = [number for number, extract in enumerate(block.extracts) if extract.part.converted]
        users_files = set(self._names).difference(self.sources[folder])
        if taken := sorted(_planned_files(manifest, converted) & users_files):
            raise InputError(
                f"{folder}/{taken[0]} is not in the manifest of the run there, so it may be your own, and "
                "the new run would replace it. Move it, or choose another folder."
            )

    def require_disk(self, needed: int, kept: Mapping[str, Folder]) -> None:
        if needed > (free := self.working.free_bytes(self._stale(kept))):
            raise InputError(
                f"The run needs up to {format_bytes(needed)} in {self.folder}, which has "
                f"{format_bytes(free)} free. Free some space, give chunks more rows, or leave out the detail."
            )

    def begin(self, manifest: Manifest, kept: Mapping[str, Folder]) -> None:
        """Remove all but the checkpoints that are kept, and write the manifest of the unfinished run."""
        self.working.remove(self._stale(kept))
        self.working.write(MANIFEST, manifest.to_json())
        self.working.copy_from(self.folder, [name for name in kept if kept[name] is not self.working])

    def finish(self, run: Run, sealed: Mapping[str, bytes], net: Totals) -> None:
        """Write the results, and put the run in its place. The summary comes last, and marks it finished."""
        tables = {name: schema.to_parquet(table) for name, table in result_tables(run, net).items()}
        for name, content in {**sealed, **tables}.items():
            self.working.write(name, content)
            run.manifest.files[name] = sha256(content)
        self.working.write(MANIFEST, manifest := run.manifest.to_json())
        self.working.write(SUMMARY, to_json(run.summary() | {"manifest_sha256": sha256(manifest)}))
        _publish(self.folder)
        run.record.folder = self.folder

    @contextlib.contextmanager
    def explaining_how_to_resume(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if self.folder.is_temporary:
                raise
            resume = f"Finished chunks are kept in {self.folder}; the same command resumes."
            raise RunError(f"{error}\n{resume}") from error.__cause__
        except InputError as error:
            if self.working.has(MANIFEST) and not self.folder.is_temporary:
                error.add_note("Correct the input and give --overwrite, which reuses the valid chunks.")
            raise

    def _stale(self, kept: Mapping[str, Folder]) -> list[str]:
        present = self.sources[self.working]
        return [name for name in present if name != MANIFEST and kept.get(name) is not self.working]


def _earlier_run(folder: Folder, overwrite: bool) -> Manifest | None:
    """Return the manifest of the folder's run, if any. Refuse a folder that no valuation could go into."""
    folder = folder.current()
    names = folder.names()
    if all(name in (REJECTS, LOCK, REPLACEMENT) or _LEFTOVER.fullmatch(basename(name)) for name in names):
        return None
    if manifest := _manifest_in(folder):
        if manifest.format_version < schema.FORMAT_VERSION and not overwrite:
            state = "a finished" if SUMMARY in names else "an unfinished"
            raise InputError(
                f"{folder} holds {state} run of an earlier version of seriatim, whose checkpoints this "
                "version cannot reuse. Choose another folder, or give --overwrite to value the block again "
                "from the start, which replaces only that run's own files."
            )
        return manifest
    # A run whose manifest is damaged still shows by the start of that file, or by a sound checkpoint.
    start = b"".join((folder.read(MANIFEST) or b"")[:64].split())
    labels = (labels_of(folder.read(name) or b"") for name in islice(filter(CHECKPOINT.fullmatch, names), 3))
    if not (start.startswith(_MANIFEST_START) or any(labels)):
        raise InputError(
            f"{folder} holds files that are not a run's ({', '.join(names[:3])}). Choose an empty folder."
        )
    if not overwrite:
        raise InputError(
            f"{folder}/{MANIFEST} is {'damaged' if MANIFEST in names else 'missing'}, so the run there "
            "cannot be resumed. Give --overwrite to replace it, or choose another folder."
        )
    return None


def _comparable(manifest: Manifest) -> dict[str, Any]:
    """Return what a run was made from, without its locations, as a file that has moved is the same file."""
    hashes: dict[str, list[str]] = {}
    for file in manifest.inputs:
        if file["role"] != SETTINGS:
            hashes.setdefault(file["role"], []).append(file["sha256"])
    settings = json.loads(to_json(manifest.settings))
    del settings["mortality_tables"], settings["age_tables"]
    for key in ("scenarios", "deterministic_scenarios"):
        settings[key] = (settings[key] or {}) | {"path": None, "curve": None}
    return {
        **{f"the contents of {role}": found for role, found in hashes.items()},
        **{f"the settings for {key}": value for key, value in settings.items()},
        "the settings for segments": manifest.segments,
        "the detail option": manifest.detail,
        "the device": manifest.device,
        "product code": {name: code["sha256"] for name, code in manifest.products.items()},
        "the version of seriatim": manifest.environment["code"],
    }


def _undamaged_run(folder: Folder, wanted: Manifest) -> Run | None:
    """Return the folder's run if it is finished and undamaged, and record that its chunks were reused."""
    try:
        record, summary = open_record(folder)
        names = list(record.manifest.files)
        inputs_moved = to_json(record.manifest.settings) != to_json(wanted.settings)
        if inputs_moved or any(map(record.damage, names, folder.read_each(names))):
            return None
        # No hash covers the summary, so its figures are worked out again.
        run = reserve(record)
        if summary | {"chunks": run.chunks} != run.summary():
            return None
    except RunError:
        return None
    folder.write(SUMMARY, to_json(json.loads(folder.read(SUMMARY) or b"") | {"chunks": run.chunks}))
    return run


def _publish(folder: Folder) -> None:
    """Move a whole replacement into the old run's place. A command that is killed meanwhile loses neither."""
    new = folder.replacement()
    if (manifest := _manifest_in(new)) is None or not new.has(SUMMARY):
        return
    old = _run_files(_manifest_in(folder), folder.names())
    folder.remove([SUMMARY])  # From here on, readers turn to the replacement.
    folder.remove(name for name in old if name != MANIFEST)
    folder.copy_from(new, list(manifest.files))
    for name in (MANIFEST, SUMMARY):
        folder.copy_in(name, new.location_of(name))
    folder.remove_replacement()


def _tidy(folder: Folder) -> None:
    """Remove what earlier commands left beside a finished run. A file that is open elsewhere may stay."""
    with contextlib.suppress(RunError):
        folder.remove_replacement()
        folder.remove(name for name in folder.names() if DRAFT.fullmatch(basename(name)))
        if (rejects := folder.read(REJECTS)) and has_header(FAULT_SCHEMA)(io.BytesIO(rejects)):
            folder.remove([REJECTS])


def _manifest_in(folder: Folder) -> Manifest | None:
    content = folder.read(MANIFEST) or b""
    with contextlib.suppress(RunError):
        return parse_manifest(content, folder)
    return None


def _run_files(manifest: Manifest | None, names: Sequence[str]) -> list[str]:
    """Return those of a folder's files that its run wrote. A damaged manifest is given as None."""
    if manifest is None:
        numbered = filter(_NUMBERED.fullmatch, names)
        own = {*_ALWAYS_WRITTEN, schema.FILED_TOTALS, schema.DETERMINISTIC_SCENARIOS, *numbered}
        own.add(schema.ASSUMPTIONS)
    elif manifest.files:
        own = {MANIFEST, SUMMARY, *manifest.files}
    else:
        # An unfinished run has not yet said which in-force files it converted.
        own = _planned_files(manifest, range(sum(file["role"] == INFORCE for file in manifest.inputs)))
    return [name for name in names if name in own]


def _planned_files(manifest: Manifest, converted: Iterable[int]) -> set[str]:
    """Return the files that a run will write. `converted` are the in-force files that it keeps copies of."""
    has_deterministic_scenarios = bool(manifest.settings["deterministic_scenarios"])
    optional = {
        schema.CASHFLOWS: manifest.detail,
        schema.POLICY_RESERVES: manifest.settings["policy_reserves"] or manifest.settings.get("statutory"),
        schema.FILED_TOTALS: stores_filed_totals(manifest.segments, has_deterministic_scenarios),
        schema.DETERMINISTIC_SCENARIOS: has_deterministic_scenarios,
        schema.ASSUMPTIONS: any(file["role"] == schema.ASSUMPTION_TABLE for file in manifest.inputs),
    }
    return {
        *_ALWAYS_WRITTEN,
        *(name for name, is_written in optional.items() if is_written),
        *(chunk.file for chunk in manifest.chunks),
        *map(schema.INFORCE_COPY.format, converted),
    }
