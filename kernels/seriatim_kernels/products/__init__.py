"""The built-in products, each in a file of its own, and the features that they share."""

from seriatim_kernels.products.factor import FactorPolicy, factor
from seriatim_kernels.products.features import account, crediting, funds, indexing, insurance, life, loans
from seriatim_kernels.products.fixed_annuity import FixedAnnuityPolicy, FixedAnnuityState, fixed_annuity
from seriatim_kernels.products.indexed_annuity import (
    IndexedAnnuityPolicy,
    IndexedAnnuityState,
    indexed_annuity,
)
from seriatim_kernels.products.indexed_universal_life import (
    IndexedUniversalLifePolicy,
    IndexedUniversalLifeState,
    indexed_universal_life,
)
from seriatim_kernels.products.payout_annuity import PayoutAnnuityPolicy, PayoutAnnuityState, payout_annuity
from seriatim_kernels.products.return_of_premium_term import (
    ReturnOfPremiumPolicy,
    ReturnOfPremiumState,
    return_of_premium_term,
)
from seriatim_kernels.products.term import TermPolicy, TermState, term
from seriatim_kernels.products.universal_life import UniversalLifePolicy, UniversalLifeState, universal_life
from seriatim_kernels.products.variable_annuity import (
    VariableAnnuityPolicy,
    VariableAnnuityState,
    variable_annuity,
)
from seriatim_kernels.products.variable_life import VariableLifePolicy, VariableLifeState, variable_life
from seriatim_kernels.products.whole_life import WholeLifePolicy, WholeLifeState, whole_life

_LIFE = (term, return_of_premium_term, whole_life, universal_life, indexed_universal_life, variable_life)
_ANNUITIES = (variable_annuity, fixed_annuity, indexed_annuity, payout_annuity)
_PRODUCTS = (factor, *_LIFE, *_ANNUITIES)
BUILT_IN = {product.name: product for product in _PRODUCTS}

__all__ = ["BUILT_IN", "account", "crediting", "funds", "insurance", "life", "loans"]
__all__ += ["FactorPolicy", "factor"]
__all__ += ["TermPolicy", "TermState", "term"]
__all__ += ["ReturnOfPremiumPolicy", "ReturnOfPremiumState", "return_of_premium_term"]
__all__ += ["WholeLifePolicy", "WholeLifeState", "whole_life"]
__all__ += ["UniversalLifePolicy", "UniversalLifeState", "universal_life"]
__all__ += ["VariableLifePolicy", "VariableLifeState", "variable_life"]
__all__ += ["VariableAnnuityPolicy", "VariableAnnuityState", "variable_annuity"]
__all__ += ["FixedAnnuityPolicy", "FixedAnnuityState", "fixed_annuity"]
__all__ += ["IndexedAnnuityPolicy", "IndexedAnnuityState", "indexed_annuity", "indexing"]
__all__ += ["IndexedUniversalLifePolicy", "IndexedUniversalLifeState", "indexed_universal_life"]
__all__ += ["PayoutAnnuityPolicy", "PayoutAnnuityState", "payout_annuity"]
