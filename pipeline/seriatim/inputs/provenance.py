"""Import these from `block` instead."""

from seriatim.inputs.block import INFORCE, SETTINGS, InputFile, files_named, require_unchanged

__all__ = ["INFORCE", "SETTINGS", "InputFile", "files_named", "require_unchanged"]
