"""Prophet model point files, which mark their header with ! and each row of data with *."""

import re
from collections.abc import Iterator
from itertools import chain

from seriatim.display import count_of
from seriatim.errors import InputError

_HEADER = re.compile(r'(?m)^ *"?!\d*"? *[,;\t]')
_DATA = re.compile(r'(?m)^ *"?\*"? *[,;\t]')
_OTHER_LINE = re.compile(r'(?m)^(?! *"?(?:!\d*|\*)"? *[,;\t]).+')
_COUNT = re.compile(r"(?im)^\W*NUMLINES\W+(\d+)")
_SAMPLE_CHARACTERS = 1 << 18


def unmarked(blocks: Iterator[str], name: str) -> Iterator[str]:
    """Yield a model point file's blocks of lines as a plain table, and any other file's as they are.

    The lines that hold neither the header nor data, such as the & line, are emptied, so that the others keep
    their numbers.
    """
    first = next(blocks, "")
    header = _HEADER.search(first, 0, _SAMPLE_CHARACTERS)
    declared = _COUNT.search(first, 0, header.start()) if header else None
    if not (declared or (header and _DATA.search(first, header.end()))):
        yield from chain([first], blocks)
        return
    rows = 0
    for block in chain([first], blocks):
        table, count = _DATA.subn("", _HEADER.sub("", _OTHER_LINE.sub("", block)))
        rows += count
        yield table
    if declared and int(declared[1]) != rows:
        raise InputError(
            f"{name}: NUMLINES is {int(declared[1]):,}, but the file has {count_of(rows, 'line')} marked "
            "with *; export it again, or correct NUMLINES if rows were added or removed on purpose"
        )
