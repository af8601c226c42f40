"""This is where Python programs import `FileFormat`, the `[format]` table of a valuation file."""

from seriatim.io.format import FileFormat

__all__ = ["FileFormat"]
