"""These modules read a segment's assets: its bonds, hedges and other assets, and the NAIC's tables."""
