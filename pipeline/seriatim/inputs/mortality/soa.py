"""The Society of Actuaries' library of tables, as pymort ships it, and those of them that mislead."""

from importlib.metadata import distribution

from seriatim.errors import InputError

_BY_ATTAINED_AGE = "its select rates are listed by attained age, where XTbML lists them by issue age"
_WITH_WAIVER = "its rates include disability claims as well as deaths"
_FACTORS = "it holds factors to apply to rates of death, not the rates"

# Files that look like sound mortality tables, and would load to wrong rates.
MISLEADING = {
    **dict.fromkeys(range(451, 457), _WITH_WAIVER),
    950: "it holds rates of remarriage, not of death",
    **dict.fromkeys(range(2360, 2364), _BY_ATTAINED_AGE),
    **dict.fromkeys((2835, 2855, 3139, 3140), _FACTORS),
    **{
        table: f"its rate at {place} is so far from both neighbours that it seems mistyped"
        for table, place in {
            210: "age 16",
            646: "age 57",
            895: "age 64",
            896: "age 64",
            959: "age 39",
            1601: "issue age 48 in policy year 3",
            2783: "age 19",
        }.items()
    },
}


def soa_document(identity: str) -> bytes:
    """The XTbML of a table. pymort is located but not imported, since that would import pandas."""
    if not (identity.isascii() and identity.isdigit() and len(identity) < 10):
        raise InputError(f"soa:{identity} is not a table id: write its number, as in soa:3265")
    file = distribution("pymort").locate_file(f"pymort/table_xml/t{int(identity)}.xml")
    try:
        return file.read_bytes()
    except FileNotFoundError:
        raise InputError(
            f"soa:{identity} is not among the tables that pymort ships: check the number, "
            "or download the table from mort.soa.org as XTbML and give the file's path"
        ) from None
