"""The files that a valuation was read from, and their hashes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from seriatim import storage
from seriatim.errors import RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.mortality import soa_identity
from seriatim.inputs.reading import reading
from seriatim.inputs.reading.locating import locate
from seriatim.inputs.valuation import Valuation

SETTINGS, INFORCE = "valuation file", "inforce"


@dataclass(frozen=True)
class InputFile:
    role: str
    location: str
    sha256: str
    stamp: str
    """Its size and time of change, or the like: quicker to compare than the hash."""


def input_files(
    valuation: Valuation, extracts: Sequence[Extract], scenario_files: Sequence[str]
) -> list[InputFile]:
    roles = [
        *([(SETTINGS, valuation.file)] if valuation.file else []),
        *((INFORCE, extract.part.origin or extract.part.path) for extract in extracts),
        *(("scenarios", location) for location in scenario_files),
        *_assumption_files(valuation),
    ]
    files = []
    for role, location in roles:
        with reading(location):
            stamp = _stamp(location)
            files.append(InputFile(role, location, storage.sha256(location), stamp))
    return files


def require_unchanged(files: Sequence[InputFile]) -> None:
    for file in files:
        with reading(file.location):
            if file.role == INFORCE and _stamp(file.location) != file.stamp:
                raise RunError(
                    storage.redact(f"{file.location} changed while it was being checked; run again.")
                )


def _stamp(location: str) -> str:
    filesystem, path = storage.resolve(location)
    info = filesystem.info(path)
    return repr([info.get(key) for key in ("size", "mtime", "ino", "ETag")])


def _assumption_files(valuation: Valuation) -> Iterator[tuple[str, str]]:
    sources = {f"mortality_tables.{name}": source for name, source in valuation.mortality_tables.items()}
    for name, plan in valuation.plans.items():
        sources |= {
            f"plans.{name}.{key}": value.get("file")
            for key, value in plan.items()
            if isinstance(value, Mapping)
        }
    for role, source in sources.items():
        if isinstance(source, str | os.PathLike) and soa_identity(source) is None:
            yield from ((role, file.location) for file in locate(source))
