"""Which files a path, folder, pattern or URL stands for."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.reading.failures import reading

_HOUSEKEEPING = re.compile(
    r"\..*|~\$.*|_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$"
    r"|Thumbs\.db|desktop\.ini|__MACOSX"
)
_TABLE = re.compile(
    r"[^.]*|.*\.(parquet|parq|pq|csv|tsv|tab|txt|psv|dat|xls[xmb]?|ods)(\.gz)?", re.IGNORECASE
)
_CREDENTIAL = re.compile(r"\w+://[^/@:]*:[^@]*@|\w+://.*\?.*=")


@dataclass(frozen=True)
class File:
    name: str
    location: str
    partition: dict[str, str | None]


def locate(source: storage.Location) -> list[File]:
    """The files, in the order of their names, with part2 before part10."""
    location = storage.absolute(source)
    if _CREDENTIAL.match(location):
        raise InputError(
            f"{storage.redact(location)}: a URL with a password or query would be recorded with the run; "
            "give credentials in the environment instead"
        )
    with reading(location):
        filesystem, path = storage.resolve(location)
        root = PurePosixPath(path)
        if filesystem.isdir(path):
            found = filesystem.find(path) if storage.is_remote(location) else _walk(path)
        elif filesystem.isfile(path):
            return [File(root.name, location, {})]
        elif re.search(r"[*?\[]", path):
            # A folder that exists is taken as it is spelt, even with a [ in its name.
            root = next(up for up in root.parents if not _is_pattern(up) or filesystem.isdir(str(up)))
            pattern = re.sub(r"([*?\[])", r"[\1]", str(root)) + path.removeprefix(str(root))
            found = [file for match in filesystem.glob(pattern) for file in filesystem.find(match)]
        else:
            filesystem.info(path)  # raises the reason: it is missing, forbidden or out of reach
            found = [path]

    inside = {PurePosixPath(file).relative_to(root) for file in found if not file.endswith("/")}
    if any("_delta_log" in file.parts for file in inside):
        raise InputError(f"{location}: a Delta table keeps deleted rows in its files; export it as Parquet")
    wanted = [file for file in inside if not any(map(_HOUSEKEEPING.fullmatch, file.parts))]
    if not wanted:
        raise InputError(f"{location}: no files found there")
    if strangers := sorted(str(file) for file in wanted if not _TABLE.fullmatch(file.name)):
        raise InputError(
            f"{location}: holds files that are not Parquet, CSV or workbooks ({', '.join(strangers[:5])}); "
            "move them out, or choose the files with a pattern such as *.parquet"
        )
    prefix = location.partition("://")[0] + "://" if storage.is_remote(location) else ""
    return [
        File(str(root.name / file), prefix + str(root / file), _partition(file))
        for file in sorted(wanted, key=_natural_order)
    ]


def _walk(folder: str) -> list[str]:
    """Unlike fsspec's, this walk follows links and does not pass over a folder that it may not open."""
    entries = Path(folder).iterdir()
    return [
        file
        for entry in entries
        if not _HOUSEKEEPING.fullmatch(entry.name)
        for file in (_walk(str(entry)) if entry.is_dir() else [entry.as_posix()])
    ]


def _is_pattern(path: PurePosixPath) -> bool:
    return bool(re.search(r"[*?\[]", str(path)))


def _natural_order(file: PurePosixPath) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), str(file)


def _partition(file: PurePosixPath) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in file.parent.parts if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
