"""The report as one HTML file. Charts are drawn here, so the page runs no script and fetches nothing."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from seriatim.analysis.checks import Checks
from seriatim.analysis.extra import needs_report_extra
from seriatim.analysis.reporting.contents import Section
from seriatim.analysis.reporting.filed import HEADLINES
from seriatim.analysis.results import cte_table
from seriatim.analysis.runs import valuation_date
from seriatim.valuation.run import Run

with needs_report_extra():
    import jinja2
    import vl_convert


def page_of(
    run: Run, prior: Run | None, checks: Checks, sections: Sequence[Section], workbook: bytes
) -> bytes:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"drawn": _drawn, "base64": _base64, "money": "{:z,.0f}".format}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        run=run,
        summary=run.summary(),
        headlines=HEADLINES,
        on=valuation_date(run),
        total=cte_table(run, 0.7).table.row(-1, named=True),
        prior=prior,
        prior_on=prior and valuation_date(prior),
        results=checks.table["result"].to_list(),
        sections=sections,
        workbook=workbook,
    ).encode()


def _drawn(chart: Any) -> str:
    """To be shown as an image, where no text in it can be taken for markup."""
    return _base64(vl_convert.vegalite_to_svg(chart.to_dict(), allowed_base_urls=[]).encode())


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
