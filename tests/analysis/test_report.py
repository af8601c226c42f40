import shutil
import subprocess
import sys
from datetime import date

import openpyxl
import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import seriatim
from filed.test_statutory import with_carried
from support import one_plan, run_command

MARKUP = '</td><img src="x" onerror="document.title=1"><b>&amp; é'
FORMULA = '=HYPERLINK("http://127.0.0.1/","x")'
LONG = "Yields up by a hundred basis points at every tenor, with no change in the spreads"
CLIPPED = """() => [...document.querySelectorAll("text")].filter(text => {
    const box = text.getBoundingClientRect(), width = document.documentElement.width.baseVal.value;
    return box.left < 0 || box.right > width || text.textContent.endsWith("…");
}).map(text => text.textContent)"""
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture(scope="module")
def reported(run, block, with_plans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    current = with_plans(block, T={"segment": MARKUP}).replace(
        valuation_date=date(2027, 3, 31),
        inforce=block.inforce[1:].with_columns(agent=pl.lit(FORMULA)),
        keep_columns=["agent"],
    )
    current = seriatim.value(current, folder / "run", progress=False)
    shocks = seriatim.sensitivities(
        current, dict.fromkeys([MARKUP, LONG], seriatim.Shock("yields", plus=0.01))
    )
    files = {"out": folder / "new" / "report.html", "workbook": folder / "report.xlsx"}
    checks = seriatim.report(current, prior=run, by="agent", sensitivities=shocks, max_fall=0.5, **files)
    assert not checks.passed
    return current, *files.values()


def test_the_page_in_a_browser_with_no_network(browser, reported, tmp_path):
    current, path, workbook = reported
    page, requests, complaints = browser.new_context(offline=True).new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())

    assert page.title() == "Reserve report at 2027-03-31"
    assert page.inner_text("#headline") == f"{current.stochastic_reserve:,.0f}"
    assert page.inner_text("#verdict") == "1 failed"
    assert page.locator("#checks tr.failed").count() == 1
    assert "new business" in page.inner_text("#walk") and current.digest in page.inner_text("#audit-record")
    assert page.locator("#reserve td").first.inner_text() == MARKUP
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) == 4 and min(widths) > 500
    for source in page.eval_on_selector_all("img", "images => images.map(image => image.src)"):
        (drawing := page.context.new_page()).goto(source)
        assert drawing.evaluate(CLIPPED) == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and not complaints

    page.get_by_text("Versions", exact=True).click()
    assert page.get_by_role("cell", name=pl.__version__, exact=True).is_visible()
    with page.expect_download() as download:
        page.get_by_text("Download the workbook").click()
    assert download.value.path().read_bytes() == workbook.read_bytes()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_workbook_holds_numbers_as_numbers_and_text_as_text(reported):
    current, _, path = reported
    book = openpyxl.load_workbook(path)
    assert {"Reserve", "Walk", "Checks", "Control totals", "Audit record"} <= set(book.sheetnames)
    assert [cell.value for cell in book["Reserve"][3]][:3] == [
        MARKUP,
        "vm20",
        pytest.approx(current.segments[MARKUP].stochastic_reserve, rel=1e-14),
    ]
    assert book["Contributions"]["A3"].value == FORMULA
    assert not [c for sheet in book for row in sheet for c in row if c.data_type == "f" or c.hyperlink]


def test_the_command_needs_only_the_run_folders(run, block, tmp_path):
    block.inforce.write_parquet(inforce := tmp_path / "inforce.parquet")
    seriatim.value(block.replace(inforce=inforce), tmp_path / "run", progress=False)
    inforce.unlink()
    done = run_command("report", tmp_path / "run", "--prior", run.record.folder, "--out", tmp_path / "r.html")
    assert done.returncode == 0, done.stderr
    assert "This section is left out. The in-force is no longer at" in (tmp_path / "r.html").read_text()
    with pytest.raises(seriatim.InputError, match="no longer at"):  # a limit is never passed unmeasured
        seriatim.compare(tmp_path / "run", run, max_psi=0.25)


@pytest.mark.parametrize("rows", [[{}], [{"policy_count": 0}]])
def test_one_scenario_and_no_reserve(rows, tmp_path):
    run = seriatim.value(one_plan(rows=rows), progress=False)
    assert seriatim.report(run, tmp_path / "r.html", prior=run, by="plan", max_rise=0, max_psi=0).passed
    assert '<span id="headline">0</span>' in (tmp_path / "r.html").read_text()


def test_figures_that_the_summary_adds_are_shown(run, tmp_path, monkeypatch):
    summary = run.summary() | {"net_premium_reserve": 1234567.8, "minimum_reserve": 7654321.0}
    summary["segments"]["term"] |= {"exclusion_ratio": 0.031, "pimr": 0.0, "minimum_reserve": 7654321.0}
    monkeypatch.setattr(seriatim.Run, "summary", lambda _: summary)
    seriatim.report(run, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert all(
        text in page
        for text in ("net premium reserve", "1,234,568", "VM-20 minimum reserve", "7,654,321", "3.10%")
    )


def test_the_statutory_reserve_leads_and_a_margin_is_the_difference_of_two_runs(tmp_path):
    valuation = with_carried()
    plans = valuation.plans | {"term": valuation.plans["term"] | {"mortality_margin": {"table": "margin"}}}
    segments = valuation.segments | {
        "term": valuation.segments["term"].model_copy(update={"unmodelled_risks": 700})
    }
    run = seriatim.value(valuation.replace(plans=plans, segments=segments, age_tables={"margin": {"0": 0.1}}))
    without = seriatim.value(valuation).statutory_reserve
    seriatim.report(run, tmp_path / "r.html", workbook=tmp_path / "r.xlsx")

    assert f'id="headline">{run.statutory_reserve:,.0f}<' in (tmp_path / "r.html").read_text()
    book = openpyxl.load_workbook(tmp_path / "r.xlsx")
    assert [cell.value for cell in book["Reserve"][3]][:6] == [
        "formula",
        "formula",
        2570,
        500,
        2070,
        "formula",
    ]
    effects = {row[0]: row[2] for row in book["Margins"].iter_rows(3, 5, values_only=True)}
    both = run.statutory_reserve - without
    assert effects == pytest.approx(
        {"mortality margin": both - 700, "unmodelled risks": 700, "all together": both}
    )


def test_it_writes_over_no_input_or_other_kind_of_file(block, run, tmp_path):
    block.inforce.write_excel(inforce := tmp_path / "inforce.xlsx")
    from_workbook = seriatim.value(block.replace(inforce=inforce), progress=False)
    with pytest.raises(seriatim.InputError, match="another of this command's files"):
        seriatim.report(from_workbook, tmp_path / "r.html", workbook=inforce)
    with pytest.raises(seriatim.InputError, match=r"named like report\.html"):
        seriatim.report(run, tmp_path / "valuation.toml")
    with pytest.raises(seriatim.InputError, match="against a prior run"):
        seriatim.report(run, tmp_path / "r.html", max_rise=0.1)


def test_without_the_extra_the_message_names_it(run, tmp_path):
    script = "import sys; sys.modules['altair'] = None; from seriatim.cli import main; main()"
    command = [sys.executable, "-c", script, "report", str(run.record.folder), "--out", tmp_path / "r.html"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "the report extra" in done.stderr and "Traceback" not in done.stderr
