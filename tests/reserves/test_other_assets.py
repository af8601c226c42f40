"""Assets whose cash flows are supplied by scenario, against closed forms."""

import polars as pl
import pytest

import seriatim
from filed.blocks import by_month, owing
from seriatim import InputError
from support import scenario_frame

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

# An asset of 100 is repaid after two years, with 120 on scenario 1 and 80 on scenario 2.
ASSETS = pl.DataFrame(
    {
        "scenario": [1, 1, 1, 2, 2, 2],
        "month": [0, 12, 24] * 2,
        "cash_flow": [0.0, 0, 120, 0, 0, 80],
        "statement_value": [100.0, 110, 0, 100, 90, 0],
    }
)
CERTAIN = ASSETS.filter(scenario=1).drop("scenario")


def backed_by(file, claims={24: 150}, ust_1y=0.0, segment={}, **settings):  # noqa: B006
    keys = {"standard": "vm21", "other_assets": file if isinstance(file, dict) else {"file": file}} | segment
    return owing(by_month(3, claims, claims), {"ust_1y": ust_1y}, keys, **settings)


def reserves(*arguments, **settings):
    return seriatim.value(backed_by(*arguments, **settings)).scenario_reserves["reserve"].to_list()


def test_they_are_a_part_of_the_starting_assets_and_their_cash_is_reinvested():
    expected = [100 + (150 - repaid) / 1.02**4 for repaid in (120, 80)]
    assert reserves(ASSETS.reverse(), ust_1y=0.04, segment={"starting_assets": 120}) == pytest.approx(
        expected
    )


def test_their_statement_value_counts_at_each_year_end():
    found = reserves(ASSETS, {0: 150, 13: -150}, segment={"starting_assets": 100})
    assert found == pytest.approx([100 + 150 - 110, 100 + 150 - 90])


def test_solved_assets_hold_a_slice_of_them_and_do_not_borrow_to_hold_the_rest():
    assert reserves(CERTAIN, {24: 60}) == pytest.approx([50, 50])
    assert reserves(CERTAIN, {24: 150}) == pytest.approx([130, 130])


def test_they_are_stored_verified_and_left_out_of_the_policies_contributions(tmp_path):
    (path := tmp_path / "assets.csv").write_text(
        "\ufeffScenario,Month,Cash Flow,Statement Value\r\n1,0,,$100.00\r\n2,0,,100\r\n1,12,0,110\r\n"
        "2,12,0,90\r\n1,24,120,0\r\n2,24,80,0\r\n3,0,,100\r\n"
    )
    run = seriatim.value(backed_by(path), tmp_path / "run")
    path.unlink()
    assert run.digest == seriatim.value(backed_by(ASSETS)).digest
    assert seriatim.verify(tmp_path / "run").largest_gap == 0
    assert seriatim.contributions(run, by="segment")["contribution"].to_list() == pytest.approx([150, 20])
    with pytest.raises(InputError, match="cannot be shocked"):
        seriatim.sensitivities(run, {"up": seriatim.Shock("yields", plus=0.01)})


def test_the_deterministic_scenarios_need_their_own_projection_unless_it_is_certain():
    twelve = scenario_frame(36, claims=by_month(3, {24: 150}), ust_1y=0).with_columns(scenario=12)
    settings = {"segment": {"standard": "vm20"}, "deterministic_scenarios": twelve}
    with pytest.raises(InputError, match="deterministic_file is required"):
        seriatim.check(backed_by(ASSETS, **settings))
    both = {"file": ASSETS, "deterministic_file": ASSETS.filter(scenario=2).with_columns(scenario=12)}
    assert seriatim.value(backed_by(both, **settings)).filed.deterministic_reserve == pytest.approx(170)
    assert seriatim.value(backed_by(CERTAIN, **settings)).filed.deterministic_reserve == pytest.approx(130)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ASSETS[:3], "on scenario 2"),
        (ASSETS[:5], "on scenario 2"),
        (ASSETS.filter(pl.col("month") != 12), "has no month 12"),
        (ASSETS.filter(pl.col("month") < 24), "with assets still held"),
        (pl.concat([ASSETS, ASSETS]), "is repeated"),
        (ASSETS.with_columns(cash_flow=1), "must be 0 in month 0"),
        (ASSETS.with_columns(pl.col("statement_value") * pl.col("scenario")), "the same on every scenario"),
        (ASSETS[:3].rename({"scenario": "trial"}), "did you mean scenario"),
    ],
)
def test_a_table_at_fault_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(backed_by(rows))
