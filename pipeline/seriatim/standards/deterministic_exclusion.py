"""The deterministic net premium test, which may excuse whole life from a modelled reserve (VM-20 6.B)."""

import numpy as np
import polars as pl

from seriatim.inputs.inforce.policies import policies_by_product, with_plan_and_segment
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals, floats_of, sum_policies
from seriatim.standards.guaranteed_terms import GuaranteedTerms
from seriatim.standards.net_premiums import valued_by_formula
from seriatim_kernels.assets.accounts import Floats

MEASURES = (
    "future_gross_premiums",
    *("prescribed_net_premiums", "prescribed_claims"),
    *("anticipated_net_premiums", "anticipated_claims"),
)


def premium_test_totals(model: Model, frame: pl.DataFrame) -> Totals:
    """Return the sums that the test compares. It is made before reinsurance on either basis (6.B.2.a)."""
    amounts = np.zeros((len(MEASURES), len(frame)))
    for policies in policies_by_product(frame, model.basis, model.rates):
        for _, terms in valued_by_formula(model, policies):
            face = terms["policy_count"] * terms["face_amount"]
            amounts[:, terms.policies.positions] = face * _per_unit(terms)
    segments = with_plan_and_segment(frame, model.basis)["_segment"]
    by_policy = pl.DataFrame({"segment": segments, **dict(zip(MEASURES, amounts, strict=True))})
    return sum_policies(by_policy, MEASURES)


def premium_test_sums(totals: Totals, segment: str) -> tuple[float, float]:
    """Return a segment's future net premiums, on the heavier mortality (6.B.5.d), and its gross premiums."""
    gross, net, claims, anticipated_net, anticipated_claims = (
        floats_of(totals, segment, measure, 1).item() for measure in MEASURES
    )
    return (anticipated_net if anticipated_claims > claims else net), gross


def _per_unit(terms: GuaranteedTerms) -> Floats:
    """Return each of the measures by policy, for a unit of face."""
    years = terms.years_since_issue
    bases = terms.whole_life_basis(), terms.whole_life_basis(_anticipated_mortality(terms))

    def to_come(premiums: Floats) -> Floats:
        return np.asarray(np.cumsum(premiums * (terms.year >= years), axis=0)[-1])  # It adds in one order.

    sums = [to_come(bases[0].gross_premium)]
    for basis in bases:
        claims = basis.value_at(years, basis.present_values(basis.claims))
        sums += [to_come(basis.modified_net_premium), claims]
    return np.array(sums)


def _anticipated_mortality(terms: GuaranteedTerms) -> Floats:
    """Return the plan's own mortality for life, with its margin and without improvement."""
    life = terms.years_of_life
    q = terms.by_year("mortality_table", life) * terms.by_year("mortality_multiplier", life)
    if "mortality_margin.table" in terms.policies.numbers:
        q *= 1 + terms.by_year("mortality_margin.table", life)
    return np.where(terms.year == life - 1, 1, terms.rated(q, life))
