"""Numbers as people write them: $250,000.00, 1.234,5, (12.50) and 5.1%."""

import polars as pl

from seriatim.inputs.reading.format import DecimalMark

_CURRENCY = r"(?:US\$|USD|CAD|EUR|GBP|CHF|[$€£¥])"


def plain_number(text: pl.Expr, decimal: DecimalMark) -> pl.Expr:
    """Null unless it is written with nothing but a sign, figures, the decimal mark and an exponent."""
    if decimal == ".":
        return text.cast(pl.Float64, strict=False)
    return pl.when(~text.str.contains(".", literal=True)).then(
        text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    )


def parse_number(text: pl.Expr, decimal: DecimalMark) -> pl.Expr:
    """The nearest float to what is written, or null."""
    plain = plain_number(text, decimal)
    bare = undress(pl.when(plain.is_null()).then(text))
    # Moving the exponent, where dividing by 100 would round twice, makes 5.1% the very same float as 0.051.
    dressed = (
        bare.str.extract(f"({number_pattern(decimal)})")
        .str.replace_all(_grouping(decimal), "")
        .str.replace(",", ".", literal=True)
        .str.replace("%", "e-2", literal=True)
    )
    return pl.coalesce(plain, dressed.cast(pl.Float64, strict=False))


def undress(text: pl.Expr) -> pl.Expr:
    """Drop the currency, and put any minus sign in front."""
    return (
        text.str.replace(rf"^{_CURRENCY}\s*-$|^-\s*{_CURRENCY}$", "0")  # the accounting format's zero
        .str.replace(rf"^([-+(\u2212]?)\s*{_CURRENCY}\s*", "${1}")
        .str.replace(rf"\s*{_CURRENCY}(\)?)$", "${1}")
        .str.replace(r"^(?:\((.*)\)|(.*)-|\u2212(.*))$", "-${1}${2}${3}")
        .str.replace(r"\s+%$", "%")
    )


def number_pattern(decimal: DecimalMark) -> str:
    """A whole undressed number. Thousands must be grouped in threes, so that 1,5 is never fifteen."""
    group = _grouping(decimal)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    return rf"^[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+|%)?$"


def _grouping(decimal: DecimalMark) -> str:
    return rf"[{',' if decimal == '.' else '.'}'\u2019 \u00a0\u2009\u202f]"
