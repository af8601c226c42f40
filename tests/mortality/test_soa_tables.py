"""Expected rates are those that the SOA publishes, or those that pymort's own parser reads."""

import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from pymort import MortXML

from seriatim.errors import InputError
from seriatim.inputs.mortality import load_mortality_table

LIBRARY = Path(distribution("pymort").locate_file("pymort/table_xml"))


def test_select_rates_give_way_to_ultimate_rates():
    table = load_mortality_table("soa:3265")
    assert [table.q(45, year) for year in (1, 25, 26)] == [0.00035, 0.01021, 0.01147]
    assert table.rates.shape == (121, 26)
    assert table.rates[45, 0] == 0.00035
    assert table.rates[70, -1] == 0.01147
    assert np.isnan(table.rates[:18]).all()
    assert "ages 18 to 120, 25-year select" in repr(table)


def test_an_issue_age_past_the_select_part_takes_ultimate_rates():
    table = load_mortality_table("soa:3265")
    assert table.q(97, 1) == table.q(45, 53)


def test_a_table_that_ends_below_one_is_closed():
    table = load_mortality_table("soa:2581")
    assert [table.q(65), table.q(119), table.q(120)] == [0.009007, 0.4, 1]


@pytest.mark.parametrize(("issue_age", "policy_year"), [(17, 1), (45, 77), (45, 0), (-1, 30)])
def test_no_rate_comes_from_outside_the_table(issue_age, policy_year):
    with pytest.raises(InputError, match=f"soa:3265.*issue age {issue_age}"):
        load_mortality_table("soa:3265").q(issue_age, policy_year)


@pytest.mark.parametrize("source", ["soa:887", "SOA:887", " Soa : 0887 "])
def test_an_id_may_be_typed_loosely(source):
    table = load_mortality_table(source)
    assert (table.source, table.title, table.q(5)) == ("soa:887", "Annuity 2000 - Male", 0.000291)


@pytest.mark.parametrize("source", ["soa:", "soa:VBT", "soa:-1", "soa:32.65", "soa:99999999", 3265])
def test_a_bad_id_is_refused(source):
    with pytest.raises(InputError, match="soa:"):
        load_mortality_table(source)


@pytest.mark.parametrize(
    ("identity", "reason"),
    [
        (1189, "classed as"),
        (2975, "2 parts.*five-year"),
        (3123, "3 parts"),
        (2583, "Projection Scale"),
        (703, "ADB"),
        (2718, "not probabilities"),
        (352, "skips issue ages 13, 14"),
        (1501, "by age and year"),
        (3601, "ultimate rates may be listed by issue age"),
        (2360, "listed by attained age"),
        (950, "remarriage"),
        (3139, "factors"),
        (895, "age 64"),
        (2761, "age 94 is 0"),
    ],
)
def test_what_is_no_simple_mortality_table_is_refused_by_name(identity, reason):
    with pytest.raises(InputError, match=rf"soa:{identity} \(.+\) cannot be used.*{reason}"):
        load_mortality_table(f"soa:{identity}")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("identity", "first_duration"),
    [(3291, 1), (1447, 0), (1041, 1), (1116, 1), (2319, 1), (301, 1)],
    ids=["plain", "from 0", "misspelt axis", "empty cells", "two ultimate axes", "ultimate starts first"],
)
def test_rates_are_those_that_pymort_reads(identity, first_duration):
    table = load_mortality_table(f"soa:{identity}")
    select, ultimate = (part.Values["vals"] for part in MortXML.from_id(identity).Tables)
    for (issue_age, duration), q in select.items():
        closed = issue_age + duration - first_duration == table.last_age
        assert table.q(issue_age, duration - first_duration + 1) == (1 if closed else q)
    assert table.rates[ultimate.index[:-1], -1].tolist() == ultimate.tolist()[:-1]


def test_zeros_that_pad_a_table_are_not_rates():
    table = load_mortality_table("soa:364")
    assert (table.last_age, table.rates[109, -1]) == (110, 0.90023)


def test_every_table_loads_or_is_refused_as_the_docs_count():
    loaded = refused = 0
    for file in LIBRARY.glob("t*.xml"):
        source = f"soa:{file.stem[1:]}"
        try:
            table = load_mortality_table(source)
        except InputError as error:
            assert str(error).startswith(f"{source} (")
            refused += 1
        else:
            rates = table.rates[~np.isnan(table.rates)]
            assert rates.min() >= 0 and rates.max() <= 1, source
            assert table.last_age < 100 or rates[-1] == 1, source
            loaded += 1
    docs = (Path(__file__).parents[2] / "docs" / "mortality.md").read_text(encoding="utf-8")
    assert f"{loaded:,} load and {refused:,} are refused" in docs


def test_an_soa_table_does_not_import_pandas():
    script = (
        "import sys; from seriatim.inputs.mortality import load_mortality_table as load;"
        "load('soa:887'); sys.exit('pandas' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
