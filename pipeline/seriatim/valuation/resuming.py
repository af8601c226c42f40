"""What a folder already holds, and what a new command may do with it."""

import json
import threading
from collections.abc import Collection, Sequence

from seriatim.errors import InputError, RunError
from seriatim.valuation.folder import MANIFEST, SUMMARY, Folder, counts_as_empty, is_own
from seriatim.valuation.manifest import FORMAT, Manifest, as_json, parse_manifest, sha256
from seriatim.valuation.run import Run, open_record, open_run
from seriatim.valuation.totals import labels_of

_FIRST_WORDS = f'{{"format":"{FORMAT}"'.encode()


def earlier_run(folder: Folder, overwrite: bool) -> Manifest | None:
    """The run that the folder holds, if any. A folder of other things is refused."""
    names = folder.names()
    if counts_as_empty(names):
        return None
    content = folder.read(MANIFEST) or b""
    try:
        if manifest := parse_manifest(content, folder):
            return manifest
    except RunError:
        pass
    checkpoints = [name for name in names if name.startswith("chunks/") and is_own(name)][:3]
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
    rebuilt = Run.reserved(record.manifest, record, run.chunks).summary()
    if any(summary.get(key) != figure for key, figure in rebuilt.items()):
        return None
    folder.remove(name for name in folder.names() if is_own(name) and name not in {MANIFEST, SUMMARY, *files})
    total = len(run.manifest.chunks)
    run.chunks.update(total=total, computed=0, reused=total)
    folder.write(SUMMARY, as_json(json.loads(folder.read(SUMMARY) or b"") | {"chunks": run.chunks}))
    return run


class Takeover:
    """Making a folder this run's. It waits for the first result, so a run that fails sooner harms nothing."""

    def __init__(
        self, folder: Folder, names: Sequence[str], manifest: Manifest, reusable: Collection[int]
    ) -> None:
        self._folder, self._manifest = folder, manifest
        kept = {MANIFEST, *(chunk.file for chunk in manifest.chunks if chunk.index in reusable)}
        self.stale = [name for name in names if is_own(name) and name not in kept]
        self._once, self._done = threading.Lock(), False

    def ensure(self) -> None:
        with self._once:
            if not self._done:
                # The summary goes first, so that a folder never looks finished with another run's files.
                self._folder.remove(name for name in self.stale if name == SUMMARY)
                self._folder.remove(name for name in self.stale if name != SUMMARY)
                self._folder.write(MANIFEST, self._manifest.to_json())
                self._done = True
