"""The files that a valuation was read from, and their hashes."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.mortality import soa_identity
from seriatim.inputs.product_files import product_file
from seriatim.inputs.valuation import Valuation
from seriatim.io import storage
from seriatim.io.files import locate, reading

SETTINGS, INFORCE, PRODUCT = "valuation file", "inforce", "product file"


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


def files_named(valuation: Valuation) -> list[str]:
    """Return the files that a valuation names, without reading them."""
    scenarios = valuation.scenarios
    sources = [valuation.file, valuation.inforce, scenarios.path, scenarios.curve]
    files = []
    for source in [*sources, *(source for _, source in _assumption_sources(valuation))]:
        if isinstance(source, str | os.PathLike):
            files.append(storage.absolute(source))
            with contextlib.suppress(InputError):
                files += [file.location for file in locate(source)]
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


def _schedule_files(where: str, table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if "file" in table:
        yield where, table["file"]
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _schedule_files(f"{where}.{key}", value)


def _assumption_files(valuation: Valuation) -> Iterator[tuple[str, str]]:
    for role, source in _assumption_sources(valuation):
        yield from ((role, file.location) for file in locate(source))


def _assumption_sources(valuation: Valuation) -> Iterator[tuple[str, storage.Location]]:
    sources = {f"mortality_tables.{name}": source for name, source in valuation.mortality_tables.items()}
    sources |= {f"age_tables.{name}": source for name, source in valuation.age_tables.items()}
    code: dict[str, None] = {}
    if settings := valuation.deterministic_scenarios:
        sources["deterministic_scenarios"] = settings.curve if settings.generator else settings.path
    for name, segment in valuation.segments.items():
        sources[f"segments.{name}.bonds.portfolio"] = segment.bonds and segment.bonds.portfolio
    for name, plan in valuation.plans.items():
        sources |= dict(_schedule_files(f"plans.{name}", plan))
        if named := product_file(plan.get("product")):
            code[storage.absolute(named[0])] = None
    yield from ((PRODUCT, location) for location in code)
    for role, source in sources.items():
        if isinstance(source, str | os.PathLike) and soa_identity(source) is None:
            yield role, source
