"""The built-in products, one a file, and the events that they share."""

from seriatim_kernels.products.factor import factor
from seriatim_kernels.products.features import account, crediting, funds, life, mortality, riders
from seriatim_kernels.products.fixed_annuity import fixed_annuity
from seriatim_kernels.products.payout_annuity import payout_annuity
from seriatim_kernels.products.term import term
from seriatim_kernels.products.universal_life import universal_life
from seriatim_kernels.products.variable_annuity import variable_annuity
from seriatim_kernels.products.variable_life import variable_life

BUILT_IN = {
    product.name: product
    for product in (
        factor,
        term,
        universal_life,
        variable_life,
        variable_annuity,
        fixed_annuity,
        payout_annuity,
    )
}

__all__ = [
    "BUILT_IN",
    "account",
    "crediting",
    "factor",
    "fixed_annuity",
    "funds",
    "life",
    "mortality",
    "payout_annuity",
    "riders",
    "term",
    "universal_life",
    "variable_annuity",
    "variable_life",
]
