"""Open economic scenarios, which are read from files, given as arrays or generated."""

from datetime import date
from pathlib import PurePath

from seriatim.errors import InputError
from seriatim.inputs.scenarios.academy_folder import AcademyFolder, is_academy_folder
from seriatim.inputs.scenarios.arrays import ScenarioArrays
from seriatim.inputs.scenarios.generated import (
    GeneratedScenarios,
    generate_scenarios,
    regenerate,
    write_scenarios,
)
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import Scenarios, ScenarioSource
from seriatim.inputs.scenarios.tables import open_table
from seriatim.io import storage
from seriatim.io.files import locate
from seriatim.io.format import DETECT, FileFormat

__all__ = [
    "ScenarioSettings",
    "Scenarios",
    "generate_scenarios",
    "open_scenarios",
    "regenerate",
    "write_scenarios",
]


def open_scenarios(
    settings: ScenarioSettings, format: FileFormat = DETECT, on: date | None = None
) -> ScenarioSource:
    """Return the source that the settings describe, having read only a header or the curve at `on`."""
    if settings.generator:
        return GeneratedScenarios(settings, format, on)
    if settings.arrays:
        return ScenarioArrays(settings)
    if not isinstance(settings.path, str):
        if settings.layout == "academy":
            raise InputError('scenarios: layout = "academy" is for a folder of files, not a frame')
        return open_table("the scenario frame", settings, format)
    name, files = PurePath(storage.redact(settings.path)).name, locate(settings.path)
    if settings.layout == "academy" or (settings.layout is None and is_academy_folder(settings.path, files)):
        return AcademyFolder(name, settings, format, files)
    return open_table(name, settings, format)
