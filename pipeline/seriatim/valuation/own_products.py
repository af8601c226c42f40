"""Checking a block, and users' own products on its rows."""

from pathlib import Path

from seriatim.inputs.block import Block, check_block
from seriatim.inputs.valuation import Valuation


def checked_block(valuation: Valuation, scratch: Path) -> Block:
    """Return the block once its inputs have passed every check."""
    return check_block(valuation, scratch)
