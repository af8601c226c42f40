"""TEMPORARY."""

from seriatim.inputs.segments import NPR_INTEREST as NPR_INTEREST
