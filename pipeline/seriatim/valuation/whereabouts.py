"""Finding a finished run's in-force again, by its hash."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from seriatim import storage
from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.provenance import INFORCE
from seriatim.inputs.reading import Part, reading
from seriatim.inputs.reading.locating import locate
from seriatim.valuation.folder import Folder
from seriatim.valuation.manifest import Manifest


def find_inforce(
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


def find_originals(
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
