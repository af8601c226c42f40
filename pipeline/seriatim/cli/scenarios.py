"""seriatim scenarios"""

import sys
from typing import Annotated

import typer


def scenarios(
    curve: Annotated[
        str, typer.Option(metavar="FILE", help="Treasury curve, as columns tenor_years and yield.")
    ],
    count: Annotated[int, typer.Option(help="Number of scenarios.")],
    years: Annotated[int, typer.Option(help="Length of each scenario.")],
    seed: Annotated[int, typer.Option(help="The same seed gives the same scenarios.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="File to write, ending in .parquet or .csv.")],
    mean_reversion_point: Annotated[
        float | None, typer.Option(help="Long-run 20-year yield, as a decimal.", show_default="0.035")
    ] = None,
) -> None:
    """Generate Treasury yields and fund returns with the Academy generator."""
    from seriatim.inputs.scenarios import write_scenarios
    from seriatim.io.storage import redact

    notes = write_scenarios(
        curve, count=count, years=years, seed=seed, out=out, mean_reversion_point=mean_reversion_point
    )
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {count:,} scenarios of {years} years to {redact(out)}")
