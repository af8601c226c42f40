"""Finding a finished run's in-force again, by its hash."""

import os
from collections.abc import Sequence
from dataclasses import replace

from seriatim import storage
from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.provenance import INFORCE
from seriatim.inputs.reading import reading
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
    """Looks at `inforce` if given; else where it was relative to the run, and then where it was."""
    offered = {_hash(file.location): file.location for file in locate(inforce)} if inforce else {}
    hashes = [file["sha256"] for file in manifest.inputs if file["role"] == INFORCE]
    found = []
    for extract, expected in zip(extracts, hashes, strict=True):
        path = extract.part.path
        if extract.part.converted:
            places, expected = [folder.location_of(path)], manifest.files[path]
        elif inforce:
            places = [offered[expected]] if expected in offered else []
        elif folder.is_remote or storage.is_remote(path) or storage.is_remote(written_to):
            places = [path]
        else:
            places = [storage.absolute(os.path.relpath(path, written_to), folder.location), path]
        existing = [place for place in dict.fromkeys(places) if _exists(place)]
        if not existing and not inforce:
            raise InputError(f"The in-force is no longer at {path}. Say where it is now with --inforce.")
        if (place := next((place for place in existing if _hash(place) == expected), None)) is None:
            where = storage.redact(existing[0] if existing else inforce)
            raise RunError(f"{where} differs from the in-force that was valued, {extract.part.name}.")
        found.append(replace(extract, part=replace(extract.part, path=place)))
    return found


def _exists(location: str) -> bool:
    with reading(location):
        filesystem, path = storage.resolve(location)
        return bool(filesystem.exists(path))


def _hash(location: str) -> str:
    with reading(location):
        return storage.sha256(location)
