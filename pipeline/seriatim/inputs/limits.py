"""Import `MAX_MONTHS` from `basis` instead."""

from seriatim.inputs.basis import MAX_MONTHS

MONTHS = MAX_MONTHS
