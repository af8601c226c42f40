"""Keep a router's roster and settings in step with their files, which may be edited while it runs."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seriatim.assignment.facts import FactSource, loose_id
from seriatim.assignment.lookups import Lookups, load_source, roster_folder
from seriatim.assignment.roster import Roster
from seriatim.assignment.settings import Settings
from seriatim.errors import InputError
from seriatim.events import log_event
from seriatim.io.storage import Location

SETTLE_SECONDS = 0.5  # a file that has not changed for this long is taken to be saved
_ROSTER_FILES = re.compile(r"(?i)(adjusters|licen[cs]es|conflicts|leave|settings)\.\w+")


class RosterFiles:
    """The files of a roster folder, and the settings file. A source of another kind has only the latter."""

    def __init__(
        self,
        roster: FactSource | Location,
        settings: Settings | Location | None,
        overrides: Mapping[str, Any],
    ) -> None:
        self._roster, self._settings, self._overrides = roster, settings, overrides
        self._folder = roster_folder(roster)
        self._read_version: object = None
        self._reading = asyncio.Lock()
        self._problem = ""
        self._spellings: dict[str, set[str]] = {}

    def read(self) -> tuple[FactSource, Settings]:
        self._read_version = self._version()
        return self._load(self._roster)

    def other_spellings(self, claim_id: str) -> set[str]:
        """Return the ids in the roster's conflicts that were probably meant as this one, as 7 for 007."""
        return self._spellings.get(loose_id(claim_id), set()) - {claim_id}

    async def follow(self, lookups: Lookups) -> None:
        """Give the look-ups the files as they now are, or raise InputError if those cannot be read.

        The old roster is never a fallback, since the edit may have withdrawn a licence or added a conflict.
        """
        if self._reading.locked() or self._version() != self._read_version:
            try:
                async with asyncio.timeout(lookups.settings.deadline), self._reading:
                    while (version := self._version()) != self._read_version:
                        await asyncio.sleep(SETTLE_SECONDS)
                        if self._version() == version:
                            await self._read_again(lookups)
                            self._read_version = version
            except TimeoutError:
                raise InputError("The roster's files keep changing, so they cannot be read whole.") from None
        if self._problem:
            raise InputError(self._problem)

    async def _read_again(self, lookups: Lookups) -> None:
        roster = self._roster if self._folder else lookups.source  # a client keeps its connections
        try:
            source, settings = await asyncio.to_thread(self._load, roster)
            if settings.services != lookups.settings.services:
                raise InputError("The settings name other services. Restart the router to use them.")
        except (InputError, OSError) as error:
            self._problem = str(error)
        else:
            self._problem = ""
            lookups.use(source, settings)
            log_event("roster read again")

    def _load(self, roster: FactSource | Location) -> tuple[FactSource, Settings]:
        source, settings = load_source(roster, self._settings, self._overrides)
        spellings: dict[str, set[str]] = {}
        if isinstance(source, Roster):
            for claim_id in source.conflicted:
                spellings.setdefault(loose_id(claim_id), set()).add(claim_id)
            for warning in source.warnings:
                log_event(warning, logging.WARNING)
        self._spellings = spellings
        return source, settings

    def _version(self) -> object:
        """Return a value that changes whenever a file does. It is cheap enough to take for every claim."""
        paths = [Path(self._settings)] if isinstance(self._settings, str | os.PathLike) else []
        with contextlib.suppress(OSError):
            if self._folder:
                paths += (path for path in self._folder.iterdir() if _ROSTER_FILES.fullmatch(path.name))
            stats = {path: path.stat() for path in paths}
            return {path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
        return "missing"
