"""From what the user names as a roster to a source and the settings that go with it."""

import os
import re
from datetime import date, datetime
from os import PathLike
from pathlib import Path

from seriatim.assignment.settings import Settings, read_settings
from seriatim.assignment.sources.protocol import FactSource
from seriatim.assignment.sources.roster import SETTINGS, Roster
from seriatim.assignment.sources.services import HttpServices
from seriatim.assignment.spelling import is_address
from seriatim.errors import InputError

AnyRoster = FactSource | str | PathLike[str]
AnySettings = Settings | str | PathLike[str] | None

TOKEN_VARIABLE = "SERIATIM_SERVICE_TOKEN"


def open_roster(
    roster: AnyRoster, settings: AnySettings = None, **changes: object
) -> tuple[FactSource, Settings]:
    """`changes` override keys of the settings, or `date_order` and `decimal` of their format."""
    folder = Path(roster) if isinstance(roster, str | PathLike) and not is_address(roster) else None
    if not isinstance(settings, Settings):
        settings = _settings_in(folder) if settings is None else read_settings(settings)
    marks = {key: value for key in ("date_order", "decimal") if (value := changes.pop(key, None))}
    settings = settings.but(changes)
    settings = settings.but({"format": dict(settings.format) | marks})

    if folder:
        return Roster.from_folder(folder, settings.format), settings
    if isinstance(roster, str):
        return HttpServices(roster, os.environ.get(TOKEN_VARIABLE)), settings
    if not isinstance(roster, FactSource):
        raise InputError(
            "A roster is a folder, a URL, or an object with skills, workload, licenses and conflicts."
        )
    return roster, settings


def open_folder(folder: Path) -> Roster:
    return Roster.from_folder(folder, _settings_in(folder).format)


def _settings_in(folder: Path | None) -> Settings:
    if folder is None or not folder.is_dir():
        return Settings()
    if os.path.lexists(folder / SETTINGS):
        return read_settings(folder / SETTINGS)
    for path in folder.iterdir():
        if re.fullmatch(r"setting.*\.toml(\.txt)?", path.name, re.IGNORECASE):
            raise InputError(f"{path} would not be read. Rename it {SETTINGS}, or name it with --settings.")
    return Settings()


def day_of(on: date | str | None) -> date:
    if isinstance(on, str):
        try:
            return date.fromisoformat(on.strip())
        except ValueError:
            raise InputError(f"The day of assignment, {on}, must be a date written as 2026-03-31.") from None
    return on.date() if isinstance(on, datetime) else on or date.today()
