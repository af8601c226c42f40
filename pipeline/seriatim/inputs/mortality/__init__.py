"""Mortality tables, from the SOA's library, XTbML files and plain tables."""

from seriatim.inputs.mortality.loading import load_mortality_table, soa_identity
from seriatim.inputs.mortality.table import MortalityTable, is_closed

__all__ = ["MortalityTable", "is_closed", "load_mortality_table", "soa_identity"]
