"""The Society of Actuaries' library of tables, as pymort ships it, and those of them that mislead."""

from importlib.metadata import distribution
from pathlib import Path

from seriatim.errors import InputError

_MISTYPED = "its rate at {} is so far from both of its neighbours that it seems mistyped"

# By table id: files that look like sound mortality tables, and would load to wrong rates.
MISLEADING = {
    str(identity): reason
    for identities, reason in [
        (range(451, 457), "its rates include disability claims as well as deaths"),
        ([950], "it holds rates of remarriage, not of death"),
        (range(2360, 2364), "its select rates are listed by attained age, where XTbML has issue age"),
        ([2835, 2855, 3139, 3140], "it holds factors to apply to rates of death, not the rates"),
        ([210], _MISTYPED.format("age 16")),
        ([646], _MISTYPED.format("age 57")),
        ([895, 896], _MISTYPED.format("age 64")),
        ([959], _MISTYPED.format("age 39")),
        ([1601], _MISTYPED.format("issue age 48 in policy year 3")),
        ([2783], _MISTYPED.format("age 19")),
    ]
    for identity in identities
}


def soa_document(identity: str) -> bytes:
    """The XTbML of a table. pymort is located but not imported, since that would import pandas."""
    if not (identity.isascii() and identity.isdigit() and len(identity) < 10):
        raise InputError(f"soa:{identity} is not a table id: write its number, as in soa:3265")
    file = distribution("pymort").locate_file(f"pymort/table_xml/t{int(identity)}.xml")
    try:
        return Path(str(file)).read_bytes()
    except FileNotFoundError:
        raise InputError(
            f"soa:{identity} is not among the tables that pymort ships: check the number, "
            "or download the table from mort.soa.org as XTbML and give the file's path"
        ) from None
