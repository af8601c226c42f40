import json

import numpy as np
import polars as pl
import pytest
import typer
from polars.testing import assert_frame_equal
from pydantic import ValidationError
from typer.testing import CliRunner

import seriatim
from seriatim.cli.valuation import scenarios
from seriatim.errors import InputError, RunError
from seriatim.inputs.scenarios import (
    ScenarioSettings,
    generate_scenarios,
    generated,
    open_scenarios,
    write_scenarios,
)
from seriatim.inputs.scenarios import generated as writing
from support import one_plan

FUNDS = ["us", "intl", "small", "aggr", "money", "itgvt", "ltcorp", "fixed", "balanced"]
YIELDS = [f"ust_{tenor}" for tenor in ["3m", "6m", "1y", "2y", "3y", "5y", "7y", "10y", "20y", "30y"]]
SMALL = {"count": 7, "years": 2, "seed": 0}


@pytest.fixture
def curve(tmp_path):
    (tmp_path / "curve.csv").write_text("Tenor Years,Yield\n20,5%\n1,0.04\n3,0.046\n")
    return tmp_path / "curve.csv"


def test_the_layout_and_the_interpolated_curve(curve):
    frame = generate_scenarios(curve, **SMALL)
    assert frame.columns == ["scenario", "month", *YIELDS, *FUNDS]
    assert frame.select("scenario", "month").rows() == [(s, m) for s in range(1, 8) for m in range(25)]
    assert frame.select("ust_3m", "ust_2y", "ust_30y", "us").row(0) == pytest.approx((0.04, 0.043, 0.05, 0))


def test_the_first_ten_of_twenty_are_the_ten_of_ten(curve, monkeypatch):
    ten = generate_scenarios(curve, count=10, years=1, seed=4)
    monkeypatch.setattr(generated, "BATCH_ROWS", 120)
    twenty = generate_scenarios(curve, count=20, years=3, seed=4)
    assert_frame_equal(twenty.filter(pl.col("scenario") <= 10, pl.col("month") <= 12), ten, check_exact=True)


@pytest.mark.parametrize("name", ["set.parquet", "set.csv"])
def test_the_command_writes_the_very_scenarios_that_a_valuation_generates(curve, tmp_path, monkeypatch, name):
    monkeypatch.setattr(generated, "BATCH_ROWS", 60)
    app, out = typer.Typer(), tmp_path / "new" / name
    app.command()(scenarios)
    options = [f"--{key}={value}" for key, value in (SMALL | {"curve": curve, "out": out}).items()]
    result = CliRunner().invoke(app, options, catch_exceptions=False)
    assert "7 scenarios" in result.stdout
    assert "3.50%" in result.stderr

    needs = dict.fromkeys(YIELDS, 11) | dict.fromkeys(FUNDS, 30)
    read = open_scenarios(ScenarioSettings(path=out, extend="flat")).load(needs, FUNDS)
    source = open_scenarios(ScenarioSettings(generator="academy", curve=curve, extend="flat", **SMALL))
    made = source.load(needs, FUNDS)
    assert source.files() == [str(curve)]
    assert read.ids.tolist() == made.ids.tolist() == source.load({}).ids.tolist()
    for series, month in needs.items():
        assert made.series[series].shape == (month + 1, 7)
        assert made.series[series].flags.c_contiguous
        assert made.series[series].tobytes() == read.series[series].tobytes()


def test_a_higher_mean_reversion_point_lifts_the_long_rate(curve):
    low, high = (generate_scenarios(curve, **SMALL, mean_reversion_point=point) for point in (0.02, 0.06))
    assert (high["ust_20y"] > low["ust_20y"]).sum() == 7 * 24


def test_too_few_years_are_refused(curve):
    source = open_scenarios(ScenarioSettings(generator="academy", curve=curve, **SMALL))
    with pytest.raises(InputError, match=r"years = 2.*needs 25 months.*3-year.*extend.*projection_years"):
        source.load({"ust_1y": 25})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,4.1\n20,4.5", "looks like a percent.*2 rows"),
        ("1,0.04\n1,0.05", "more than once"),
        ("12,0.04\n240,0.05", "not a tenor in years"),
        ("1,\n20,0.05", "is blank"),
        ("1,0.01\n20,0", "logarithm"),
        ("", "no rows"),
    ],
)
def test_a_faulty_curve_is_refused(curve, rows, message):
    curve.write_text(f"tenor_years,yield\n{rows}\n")
    with pytest.raises(InputError, match=message):
        generate_scenarios(curve, **SMALL)


@pytest.mark.parametrize("fault", [{"count": 0}, {"count": 100_001}, {"years": 151}, {"seed": -1}])
def test_limits_are_input_errors(curve, fault):
    with pytest.raises(InputError, match=next(iter(fault))):
        generate_scenarios(curve, **SMALL | fault)


def test_a_failed_write_loses_nothing(curve, tmp_path, monkeypatch):
    def fill_the_disk(frames, stream):
        stream.write(b"PAR1")
        raise OSError("No space left on device")

    write_scenarios(curve, **SMALL, out=tmp_path / "set.parquet")
    earlier = (tmp_path / "set.parquet").read_bytes()
    monkeypatch.setattr(writing, "_write_parquet", fill_the_disk)
    with pytest.raises(RunError, match="cannot be written"):
        write_scenarios(curve, **SMALL, out=tmp_path / "set.parquet")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["curve.csv", "set.parquet"]
    assert (tmp_path / "set.parquet").read_bytes() == earlier


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_an_earlier_generated_set_is_replaced(curve, tmp_path, suffix):
    out = tmp_path / f"set.{suffix}"
    for count in (7, 3):
        write_scenarios(curve, **SMALL | {"count": count}, out=out)
    frame = getattr(pl, f"read_{suffix}")(out)
    assert frame["scenario"].max() == 3

    published = frame.with_columns(pl.col(pl.Float64).round(6))
    for save in (
        getattr(published, f"write_{suffix}"),
        getattr(pl.DataFrame({"policy_id": ["A"]}), f"write_{suffix}"),
        lambda path: path.write_bytes(b'\xff"notes,\n\x00'),
    ):
        save(out)
        theirs = out.read_bytes()
        with pytest.raises(InputError, match="Seriatim did not write it"):
            write_scenarios(curve, **SMALL, out=out)
        assert out.read_bytes() == theirs


def test_the_curve_is_never_replaced(curve, tmp_path):
    (tmp_path / "link.csv").symlink_to(curve)
    for name, message in [("curve.csv", "another of"), ("link.csv", "another of"), ("set.xlsx", "ends in")]:
        with pytest.raises(InputError, match=message):
            write_scenarios(curve, **SMALL, out=tmp_path / name)
    assert curve.read_text().startswith("Tenor Years")


def is_illustrative(source, **settings):
    return open_scenarios(ScenarioSettings(path=source, **settings)).load({"ust_1y": 11}).illustrative


def test_generated_scenarios_stay_illustrative_however_they_are_saved(curve, tmp_path):
    frame = generate_scenarios(curve, **SMALL)
    assert open_scenarios(ScenarioSettings(generator="academy", curve=curve, **SMALL)).load({}).illustrative
    for name in ("set.csv", "set.parquet"):
        write_scenarios(curve, **SMALL | {"years": 1}, out=tmp_path / name)
        assert is_illustrative(tmp_path / name)
    frame.write_csv(tmp_path / "excel.csv", float_precision=9, separator=";", decimal_comma=True)
    assert is_illustrative(tmp_path / "excel.csv")
    assert is_illustrative(frame)
    assert is_illustrative(frame.cast({pl.Float64: pl.Float32}))
    assert is_illustrative(frame.filter(scenario=3).reverse().select("scenario", "month", *YIELDS[2:5]))
    assert is_illustrative(frame.rename({"ust_1y": "short"}), series={"ust_1y": "short"}, extend="flat")


def test_other_scenarios_are_not_called_illustrative(curve):
    frame = generate_scenarios(curve, **SMALL)
    assert not is_illustrative(frame.with_columns(pl.col(pl.Float64).round(6)))  # as the Academy's files are
    assert not is_illustrative(frame.with_columns(**dict.fromkeys(YIELDS, pl.col("ust_1y"))))
    assert not is_illustrative(frame.with_columns(ust_30y=pl.col("ust_20y") + 0.001))
    assert not is_illustrative(frame.with_columns(ust_30y=pl.lit("n/a")))


GENERATOR = {"generator": "academy", "curve": "curve.csv", **SMALL}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either path"),
        (GENERATOR | {"path": "a.csv"}, "either path"),
        ({"generator": "academy", "count": 1}, "also needs years, seed, curve"),
        (GENERATOR | {"count": True}, "valid integer"),
        (GENERATOR | {"mean_reversion_point": 3.5}, "0.035 for 3.5%"),
        (GENERATOR | {"layout": "goes"}, "remove layout"),
        ({"path": "a.csv", "seed": 0}, "remove seed"),
        ({"path": "a.csv", "extend": True}, "flat"),
        ({"path": "a.csv", "extnd": "flat"}, "extnd"),
        ({"path": 5}, "give a file"),
        (np.ones((2, 2)), "vector"),
    ],
)
def test_nonsense_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        ScenarioSettings.model_validate(settings)


def test_settings_describe_themselves_without_secrets():
    described = ScenarioSettings(**GENERATOR).describe()
    expected = GENERATOR | {"mean_reversion_point": 0.035}
    assert json.loads(json.dumps(described)) == expected
    assert ScenarioSettings.model_validate("s3://me:secret@bucket/a.csv").describe() == {
        "path": "s3://bucket/a.csv"
    }
    assert ScenarioSettings.model_validate(np.ones(2)).describe() == {"path": "frame"}


def test_a_run_on_a_generated_file_is_illustrative(curve, tmp_path):
    write_scenarios(curve, **SMALL | {"years": 5}, out=tmp_path / "set.csv")
    seriatim.value(one_plan(scenarios=tmp_path / "set.csv"), tmp_path / "run")
    assert seriatim.open_run(tmp_path / "run").summary()["illustrative"]
