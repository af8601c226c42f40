"""The settings of a valuation's `[format]` table, for use from Python."""

from seriatim.io.format import FileFormat

__all__ = ["FileFormat"]
