"""The reserve standards: from a block's cash flows to the figures that are filed.

`reserves` finds each segment's stochastic reserve. `vm20`, `vm21` and `vm22` each say what that standard
adds to it, while `pv` adds nothing. `filing` and `allocation` apply them, net and gross of reinsurance.
"""
