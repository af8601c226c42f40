"""The features that move mortality away from its table: improvement over time, and margins."""

from seriatim_kernels import AgeTable, Month, age_table, clamp, number

VM20_FUTURE_YEARS = 20
"""VM-20 Section 9.C.7.f allows this many years of improvement after the valuation date."""


class Improvement:
    scale: AgeTable = age_table("annual fall in mortality", low=-0.1, high=0.1)
    table_year: float = number("calendar year of the table's rates", low=1900, high=2200)
    future_scale: AgeTable = age_table(
        "the scale after the valuation date", same_as="scale", low=-0.1, high=0.1
    )
    future_years: float = number("years from the valuation date at which it stops", default=999, high=999)


class Margin:
    table: AgeTable = age_table("share added to mortality", low=-0.9, high=2)


def improvement_factor(rule: Improvement, month: Month) -> float:
    """Return the factor for improvement from the middle of the table's year to that of this policy year."""
    now = month.anniversary_time + 0.5
    past = min(now, month.valuation_time) - (rule.table_year + 0.5)
    future = clamp(now - month.valuation_time, 0, rule.future_years)
    factor: float = (1 - month.at_age(rule.scale)) ** past * (1 - month.at_age(rule.future_scale)) ** future
    return factor
