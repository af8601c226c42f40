"""What a net premium reserve reads of each contract: its guarantees, for every policy year since issue."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seriatim.errors import RunError
from seriatim.inputs.assumptions.table import stack
from seriatim.inputs.inforce.lookups import RowTables, integers
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.net_premium_rules import NPR_TABLE, valued_as
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.projection.model import CASH_VALUE_TODAY, Model, naming_the_policy
from seriatim.standards.month_in_progress import unexpired_share
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.backends import get_backend
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.products import return_of_premium_term, whole_life
from seriatim_kernels.reserves import net_premium as npr
from seriatim_kernels.reserves.secondary_guarantee import Contract, Position, Terms


@dataclass(frozen=True)
class GuaranteedTerms:
    """These are the terms of some policies that are in force, whatever `projection_years` is.

    Amounts are for one policy, before reinsurance. Arrays are by policy, or by policy year from 0 and policy.
    """

    model: Model
    policies: Policies

    def __getitem__(self, key: str) -> Floats:
        return np.full(len(self.policies), self.policies.numbers[key], np.float64)

    @cached_property
    def years_of_life(self) -> Floats:
        """The valuation table ends after this many policy years."""
        ages = np.array([len(self.model.rates[name]) for name in self.model.basis.tables])
        return np.asarray(ages[integers(self[NPR_TABLE])] - self["issue_age"])

    @cached_property
    def cover(self) -> Floats:
        return np.minimum(self["term_years"], self.years_of_life)

    @cached_property
    def year(self) -> Floats:
        """This column counts the policy years from 0, and is long enough for every policy."""
        longest = self.years_of_life if valued_as(self.policies.formulas) is whole_life else self.cover
        return np.arange(max(longest.max(), self["_duration"].max() // 12) + 1)[:, None]

    @cached_property
    def years_since_issue(self) -> Floats:
        """This time runs from issue to the end of the valuation date, and counts the last month's days."""
        return (self["_duration"] - unexpired_share(self.policies, self.model.basis.valuation_date)) / 12

    def by_year(self, key: str, years: Floats) -> Floats:
        """Return an input as it stands on each anniversary for so many years, and 0 from then on."""
        found, values = RowTables.of(self.policies, key), self[key]
        if found.tables:
            # Policies of one table, issue age and year of issue share their rates.
            table, age, _, issued = np.broadcast_arrays(*found.cell(-self["_duration"]))
            _, one, own = np.unique((table * 256 + age) * 4096 + issued, True, True)
            year = integers(self.year)
            rates = stack(found.tables).at(table[one], age[one] + year, year, issued[one] + year)
            values = np.where(found.rows, rates.take(own, axis=1), values)
        return self._complete(np.where(self.year < years, values, 0.0), f"rate in {key}")

    def rated(self, q: Floats, years: Floats) -> Floats:
        """Return mortality with each life's rating and flat extra (section 3.C.1.f), unless it is certain."""
        if not self._has_built_in("rating"):
            return q
        rated = q * self.by_year("rating", years) + self.flat_extra(years)
        return np.where(q < 1, np.minimum(rated, 1), 1)

    def flat_extra(self, years: Floats) -> Floats:
        """Return the extra deaths in each year, which are also the extra premium per unit of face."""
        if not self._has_built_in("flat_extra"):
            return np.zeros_like(self.year)
        return self.by_year("flat_extra", np.minimum(years, self["flat_extra_years"])) / 1000

    def q(self, years: Floats) -> Floats:
        return self.rated(self.by_year(NPR_TABLE, years), years)

    def premiums(self, **numbers: Floats) -> Floats:
        """Return what the product's own events collect at guaranteed rates, per unit of face."""
        own, formulas = self.policies, npr.premium_formulas(self.policies.formulas)
        if source := npr.not_fixed_at_issue(formulas):
            raise RunError(f"npr cannot value product {formulas.name}, whose premiums depend on {source}.")
        values = own.numbers | numbers
        for guaranteed in own.formulas.with_role("guaranteed premium rates"):
            values |= dict.fromkeys(own.formulas.with_role("current premium rates"), values[guaranteed])
        values = {key: each for key, each in values.items() if key in formulas.inputs or key.startswith("_")}
        from_issue = replace(own, formulas=formulas, numbers=values).with_numbers(
            premiums_paid_to=np.array(np.nan),
            _calendar=values["_calendar"] - values["_duration"],
            **dict.fromkeys(("_duration", "_first_month"), np.array(0.0)),
            **dict.fromkeys(("_end_month", "_stop_month"), 12 * self.cover),
        )
        with naming_the_policy(from_issue):
            premiums = get_backend().sums_by_policy_year(formulas, self.model.rows(from_issue), "premiums")
        premiums = np.pad(premiums, ((0, len(self.year) - len(premiums)), (0, 0)))
        return self._complete(premiums, "premium") / np.where(self["face_amount"] > 0, self["face_amount"], 1)

    def cash_value(self) -> Floats:
        """Return the cash value on the valuation date, which the product's opening events work out."""
        first_month = {key: np.minimum(self[key], 1) for key in ("_end_month", "_stop_month")}
        one = self.policies.with_numbers(policy_count=np.array(1.0), **first_month)
        rows, today = self.model.contract_rows(one), CASH_VALUE_TODAY
        with naming_the_policy(one):
            sums = get_backend().weighted_sums(one.formulas, rows, today.scenarios, today.by_measure)
        return sums[CASH_VALUE]

    def term_basis(self) -> npr.NetPremiumBasis:
        gross = standard = self.premiums()
        if self.flat_extra(self.cover).any():
            standard = self.premiums(flat_extra=np.array(0.0))
        refund = None
        if valued_as(self.policies.formulas) is return_of_premium_term:
            paid, years = np.cumsum(standard, axis=0), self["refund_years"]
            refund = npr.Refund(
                paid * self.by_year("surrender_share", years - 1), paid * (self.year == years - 1)
            )
        return npr.net_premium_basis(self.q(self.cover), gross, self[NPR_INTEREST], refund, standard)

    def whole_life_basis(self, q_for_life: Floats | None = None) -> npr.CommissionersBasis:
        q = self.q(self.years_of_life) if q_for_life is None else q_for_life
        interest, deficiency = self[NPR_INTEREST], self["npr.deficiency_reserve"]
        return npr.commissioners_basis(q, self.cover, self._premiums, interest, deficiency)

    def universal_life(self) -> tuple[Contract, Position]:
        guarantee = np.minimum(self.cover, self["shadow.to_age"] - self["issue_age"])
        contract = Contract(
            self["face_amount"],
            self["death_benefit_option"],
            self.by_year("corridor.factors", self.cover),
            self.cover,
            guarantee,
            self._account("npr.guaranteed_", "guaranteed_rate", "npr.guaranteed_coi_table", self.cover),
            self._account("shadow.", "shadow.interest", "coi_table", guarantee),
        )
        now = Position(
            self.years_since_issue, self["_duration"], self["account_value"], self["shadow.account"]
        )
        return contract, now

    @cached_property
    def _premiums(self) -> Floats:
        return self.premiums()

    def _account(self, prefix: str, interest: str, table: str, years: Floats) -> Terms:
        """Return the terms of the real or the shadow account, until the age at which death is certain."""
        q = self.by_year(table, years)
        years = np.minimum(years, np.where(q < 1, np.inf, self.year).min(axis=0))
        per_unit = self.by_year(f"{prefix}unit_charge", years) / 1000 + self.flat_extra(years) / 12
        paying = np.minimum(years, self["npr.premium_years"])
        return Terms(
            (1 + self.by_year(interest, years)) ** (1 / 12),
            self.by_year(f"{prefix}coi_multiplier", years) * (1 - (1 - q) ** (1 / 12)),
            self.by_year(f"{prefix}policy_charge", years) + per_unit * self["face_amount"],
            (self.year < paying) - self.by_year(f"{prefix}premium_load", paying),
        )

    def _has_built_in(self, key: str) -> bool:
        """Return whether the product has an adjustment, and has not taken its name for something else."""
        return key in self.policies.formulas.inputs and self.policies.formulas.inputs[key].adjustment

    def _complete(self, by_year: Floats, lacking: str) -> Floats:
        if not np.isfinite(by_year).all():
            row, year = np.argwhere(~np.isfinite(by_year).T)[0].tolist()
            raise RunError(
                f"policy {self.policies.frame['policy_id'][row]}: its net premium reserve needs every year "
                f"since issue, but there is no {lacking} for age {self['issue_age'][row] + year:g}"
            )
        return by_year
