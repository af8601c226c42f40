"""The public import path of `FileFormat`."""

from seriatim.io.format import FileFormat

__all__ = ["FileFormat"]
