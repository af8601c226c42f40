"""The labels of a table's keys as people write them: names such as `Preferred`, and bands such as `0-39`."""

import math
import re
import unicodedata
from typing import NamedTuple

from seriatim.io.format import DecimalMark


class Band(NamedTuple):
    """The numbers from `low` until before `high`. A single number is a band that holds only itself."""

    low: float
    high: float


_NUMBER = r"[$£€]?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[-+]?\d{1,3})?)(k|m|%|)"
_EXPONENTS = {"": 0, "k": 3, "m": 6, "%": -2}
_PREFIX = r"^(policy|issue|attained)?(years?|yrs?|py|y|ages?|durations?|dur)(?=\d)"
_BELOW = "(?:<|under|below|lessthan)"
# Each form names what its numbers are: the first value, the one before it, the last, or the one after it.
_FORMS = {
    "N": ("only",),
    "N(?:-|to|through)N": ("first", "last"),
    f"N(?:-|to){_BELOW}N": ("first", "after"),
    r"N(?:\+|(?:and|or|&)(?:over|above|up|older|later|more|after))": ("first",),
    "(?:>=|≥)N": ("first",),
    "(?:>|over|above)N": ("before",),
    "(?:<=|≤|upto)N": ("last",),
    "N(?:and|or|&)(?:under|below|younger|earlier|less|before)": ("last",),
    f"{_BELOW}N": ("after",),
}


def comparable_label(label: str) -> str:
    """Return the form in which labels are compared. A spreadsheet turns 01 into 1, so those are the same."""
    text = " ".join(unicodedata.normalize("NFKC", label).replace("\u2013", "-").casefold().split())
    return digits[1] if (digits := re.fullmatch(r"0*(\d+)(?:\.0+)?", text)) else text


def is_ultimate(label: str) -> bool:
    """Return whether a label stands for every year after those that have numbers."""
    return re.fullmatch(r"(?i)ult(\.|imate)?|thereafter", label.strip()) is not None


def parse_band(label: str, decimal: DecimalMark = ".") -> Band | None:
    """Return the band that a label such as `5`, `0-39`, `40+` or `under $100k` stands for, if any."""
    text = re.sub(_PREFIX, "", re.sub("[\u2010-\u2015\u2212]", "-", "".join(label.casefold().split())))
    if decimal == ",":
        text = text.translate(str.maketrans(".,", ",."))
    for form, meanings in _FORMS.items():
        if found := re.fullmatch(form.replace("N", _NUMBER), text):
            digits, suffixes = found.groups()[::2], found.groups()[1::2]
            if suffixes[-1] and not suffixes[0] and float(digits[0].replace(",", "")):
                if suffixes[-1] != "%":
                    return None  # 100-250k may start at 100 or at 100,000.
                suffixes = ("%", "%")
            numbers = map(_number, digits, suffixes)
            band = band_of(**dict(zip(meanings, numbers, strict=True)))
            return band if band.low < band.high else None
    return None


def band_of(
    only: float | None = None,
    first: float = -math.inf,
    before: float | None = None,
    last: float = math.inf,
    after: float | None = None,
) -> Band:
    """Return the band of `only` one number, or the one that has these ends or lies just within them."""
    if only is not None:
        first = last = only
    low = first if before is None else math.nextafter(before, math.inf)
    return Band(low, math.nextafter(last, math.inf) if after is None else after)


def _number(digits: str, suffix: str) -> float:
    mantissa, _, exponent = digits.replace(",", "").partition("e")
    return float(f"{mantissa}e{int(exponent or 0) + _EXPONENTS[suffix]}")
