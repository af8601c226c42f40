"""Recognise the layout of the scenarios from their header or their files' names."""

from pathlib import PurePath

from seriatim import storage
from seriatim.errors import InputError, suggestion
from seriatim.inputs.reading import FileFormat, column_name, read_header
from seriatim.inputs.reading.format import DETECT
from seriatim.inputs.reading.locating import File, locate
from seriatim.inputs.scenarios.academy_folder import WORKBOOK_NAMES, AcademyFolder, series_name
from seriatim.inputs.scenarios.by_row import KEYS, Columns, ScenarioTable
from seriatim.inputs.scenarios.generated import GeneratedScenarios
from seriatim.inputs.scenarios.goes import GoesTable, goes_columns
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import ScenarioSource
from seriatim_kernels.academy import SERIES


def open_scenarios(settings: ScenarioSettings, format: FileFormat = DETECT) -> ScenarioSource:
    """Find which series are on offer, reading no more than a header or the generator's curve."""
    if settings.generator:
        return GeneratedScenarios(settings, format)
    if not isinstance(settings.path, str):
        if settings.layout == "academy":
            raise InputError('scenarios: layout = "academy" is for a folder of files, not a frame')
        return _open_table("the scenario frame", settings, format)
    name, files = PurePath(storage.redact(settings.path)).name, locate(settings.path)
    if settings.layout == "academy" or (settings.layout is None and _named_by_series(files, settings.path)):
        return AcademyFolder(name, settings, format, files)
    return _open_table(name, settings, format)


def _named_by_series(files: list[File], path: str) -> bool:
    """Files such as US.csv and UST_1y.csv. One file called small.csv may be just a small file."""
    named = [file for file in files if series_name(file.name) in (*SERIES, *WORKBOOK_NAMES)]
    return bool(named) and files[0].location != storage.absolute(path)


def _open_table(name: str, settings: ScenarioSettings, format: FileFormat) -> ScenarioTable:
    mapped = {series: tuple(map(column_name, places)) for series, places in settings.series.items()}
    expected = [*KEYS, "scen", "time", *SERIES, *(column for places in mapped.values() for column in places)]
    header = read_header(settings.path, label=name, expect=expected, format=format)
    is_goes = settings.layout == "goes" or (settings.layout is None and {"scen", "time"} <= set(header))
    columns: Columns = goes_columns(header) if is_goes else {column: (column,) for column in (*KEYS, *header)}
    columns |= mapped

    problems = [
        f"scenarios.series.{series}: {name} has no column {column}; {suggestion(column, header)}"
        for series, places in mapped.items()
        for column in places
        if column not in header
    ]
    problems += [f"scenarios.series.{key} must name one column" for key in KEYS if len(columns[key]) > 1]
    if absent := [columns[key][0] for key in KEYS if key not in mapped and columns[key][0] not in header]:
        problems.append(
            f"{name}: has no column {' or '.join(absent)}, among {', '.join(header[:8])}"
            f"{', ...' if len(header) > 8 else ''}. Give one row for each scenario and month, and rename "
            'those columns or map them under [scenarios.series]; for Academy files, set layout = "academy"'
        )
    if settings.fund_values:
        problems.append(
            f"scenarios.fund_values is for the Academy's folders, and {name} holds returns: remove it"
        )
    if settings.step not in (None, "monthly"):
        problems.append(
            f"scenarios.step: only the Academy's folders may be {settings.step}; give monthly rows"
        )
    if problems:
        raise InputError(*problems)
    return (GoesTable if is_goes else ScenarioTable)(name, settings, format, columns)
