from datetime import date

import polars as pl
import pytest

from seriatim.errors import InputError
from seriatim.inputs.scenarios import generate_scenarios
from seriatim.inputs.scenarios.curves import read_curve
from seriatim.io.format import FileFormat
from seriatim_kernels.esg.rates import at_tenors

# The yields are made up. 29 March 2024 was Good Friday, and the 31st a Sunday.
TREASURY = """Date,"1 Mo","1.5 Month","4 Mo","1 Yr","20 Yr","30 Yr"
04/01/2024,5.00,5.10,5.20,5.30,5.40,5.50
03/28/2024,0.03,0.15,0.20,4.07,4.61,
03/27/2024,3.00,3.10,3.20,3.30,3.40,3.50
"""
FRED = """observation_date,DGS1MO,DGS1,DGS20,DTB3,T10Y2Y
2024-03-27,3.00,3.30,3.40,9,9
2024-03-28,0.03,4.07,4.61,9,9
2024-03-29,.,.,.,9,9
2024-04-01,5.00,oops,5.40,9,9
"""
H15 = """"Series Description","At 1-month constant maturity","At 1-year","At 20-year"
"Unit:","Percent:_Per_Year","Percent:_Per_Year","Percent:_Per_Year"
"Multiplier:","1","1","1"
"Currency:","NA","NA","NA"
"Time Period","RIFLGFCM01_N.B","RIFLGFCY01_N.B","RIFLGFCY20_N.B"
2024-03-28,0.03,4.07,4.61
2024-03-29,ND,ND,ND
"""
QUARTER_END = date(2024, 3, 31)


@pytest.fixture
def read(tmp_path):
    def read(text, on=QUARTER_END):
        (tmp_path / "rates.csv").write_text(text)
        points, notes = read_curve(tmp_path / "rates.csv", FileFormat(), on)
        return at_tenors(points), notes

    return read


@pytest.mark.parametrize(
    "text",
    [
        TREASURY,
        TREASURY.replace("/2024", "/24"),
        TREASURY.replace("4.07", "4.07%").replace("4.61,", "4.61,N/A"),
        TREASURY.replace(",", ";").replace(".", ",").replace("1,5 Month", "1.5 Month"),
        FRED,
        FRED.replace("observation_date", "DATE").replace(".,", ","),
        H15,
        "Date,1Y,20Y\n2024-03-28,0.0407,0.0461\n2024-03-28,0.0407,0.0461\n",
    ],
)
def test_a_download_gives_the_last_business_day(read, text):
    curve, notes = read(text)
    assert (curve["ust_1y"], curve["ust_20y"], curve["ust_30y"]) == (0.0407, 0.0461, 0.0461)
    assert "that of 2024-03-28" in notes[0]


def test_a_tenor_of_a_month_and_a_half_and_yields_below_a_quarter_percent(read):
    # Three months is 60% of the way from 1.5 months to 4.
    assert read(TREASURY)[0]["ust_3m"] == pytest.approx(0.0015 + 0.6 * 0.0005, rel=1e-12)


def test_the_valuation_dates_row_is_taken_and_not_the_latest(read):
    assert read(TREASURY, date(2024, 3, 27))[0]["ust_1y"] == 0.033


def test_a_folder_holds_a_file_for_each_series(tmp_path):
    (tmp_path / "DGS1.csv").write_text("DATE,DGS1\n2024-03-27,0.05\n2024-03-28,0.07\n")
    (tmp_path / "DGS20.csv").write_text("DATE,DGS20\n2024-03-27,1.9\n2024-03-28,2.0\n")
    curve, _ = read_curve(tmp_path, FileFormat(), QUARTER_END)
    assert curve == ((1, 0.0007), (20, 0.02))
    (tmp_path / "DGS5.csv").write_text("DATE,DGS5\n2024-03-27,1.0\n")
    with pytest.raises(InputError, match=r"DGS5.csv ends on 2024-03-27"):
        read_curve(tmp_path, FileFormat(), QUARTER_END)


@pytest.mark.parametrize(
    ("text", "on", "message"),
    [
        (TREASURY, date(2024, 4, 2), "no yields for 2024-04-02.*curve_date = 2024-04-01"),
        (TREASURY.replace("03/28", "03/26"), QUARTER_END, "no yields for 2024-03-28"),
        (TREASURY, date(2023, 12, 31), "starts on 2024-03-27"),
        (TREASURY, None, "--date 2024-04-01"),
        (TREASURY.replace("03/27", "03/28"), QUARTER_END, "two different yields"),
        (TREASURY.replace("03/27", "03/32"), QUARTER_END, "not a date.*row 4"),
        (TREASURY.replace("4.07", "407"), QUARTER_END, 'not a yield.*row 3 ."407"'),
        (FRED, date(2024, 4, 1), 'not a number.*row 5 ."oops"'),
        ("DATE,DTB3\n2024-03-28,5.2\n", QUARTER_END, "DTB3 is a bill's rate on a discount basis"),
        ("Date,4 WEEKS BANK DISCOUNT\n03/28/2024,5.2\n", QUARTER_END, "discount basis"),
        ("DATE,GS1,GS20\n2024-03-01,5,4\n", QUARTER_END, "GS1 is an average"),
        ("DATE,DGS1,DGS20\n" + "".join(f"2024-0{m}-01,5,4\n" for m in "123"), date(2024, 3, 1), "averages"),
        ("Date,5 YR,10 YR,30 YR\n03/28/2024,1.8,1.9,2.1\n", QUARTER_END, "from 5 to 30 years.*real yields"),
        ("term,rate\n1,0.04\n", QUARTER_END, "its columns are term, rate"),
    ],
)
def test_yields_that_are_not_the_days_curve_are_refused(read, text, on, message):
    with pytest.raises(InputError, match=f"rates.csv.*{message}"):
        read(text, on)


def test_daily_yields_generate_the_same_scenarios_as_a_plain_curve():
    daily = pl.DataFrame({"Date": [date(2024, 3, 27), date(2024, 3, 28)], "1 Yr": [3.0, 4.07], "20 Yr": 4.61})
    plain = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.0407, 0.0461]})
    small = {"count": 2, "years": 1, "seed": 1}
    assert generate_scenarios(daily, curve_date="2024-03-31", **small).equals(
        generate_scenarios(plain, **small)
    )
