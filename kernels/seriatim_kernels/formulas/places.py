"""Telling a user's code from Seriatim's and from libraries', so that a message points at the right line."""

import linecache
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_TRACER = ("seriatim_kernels.formulas.", "seriatim_kernels.interface.", "seriatim_kernels.engine.")
_OURS = ("seriatim", "seriatim_kernels")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Place(NamedTuple):
    file: str
    line: int

    def quoted(self, whole_path: bool = True) -> str:
        """Return the lines that end a message."""
        file = self.file if whole_path else Path(self.file).name
        return f"\n  {file}, line {self.line}\n    {linecache.getline(self.file, self.line).strip()}".rstrip()


def is_tracer(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_TRACER)


def is_built_in(code: object) -> bool:
    """Return whether a function or a frame belongs to the built-in products."""
    names = code.f_globals if isinstance(code, FrameType) else getattr(code, "__globals__", {})
    return str(names.get("__name__")).startswith("seriatim_kernels.products.")


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if file := getattr(sys.modules.get(package), "__file__", None):
        return package != "__main__" and (file.startswith(_INSTALLED) or package in _OURS)
    return package in sys.stdlib_module_names


def place_among(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    """Return the innermost line that the user wrote, of frames that are given outermost first."""
    outside = [(frame, line) for frame, line in frames if not is_tracer(frame)]
    own = [(frame, line) for frame, line in outside if not is_library(str(frame.f_globals.get("__name__")))]
    return next((Place(frame.f_code.co_filename, line) for frame, line in reversed(own or outside)), None)
