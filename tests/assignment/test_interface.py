"""The public functions name every option, and their results print well."""

import inspect

import pytest

from assignment.support import claim, roster, run
from seriatim import assignment
from seriatim.errors import InputError

TWINS = [name.removesuffix("_async") for name in assignment.__all__ if name.endswith("_async")]


@pytest.mark.parametrize("name", TWINS)
def test_a_function_and_its_coroutine_have_the_same_named_parameters(name):
    plain, twin = (inspect.signature(getattr(assignment, each)) for each in (name, f"{name}_async"))
    assert plain == twin
    assert all(each.kind != each.VAR_KEYWORD for each in plain.parameters.values())


@pytest.mark.parametrize(
    "key", sorted({*assignment.Settings.model_fields, "date_order", "decimal"} - {"cache_seconds"})
)
def test_every_setting_is_a_parameter_that_is_checked(key, ledger):
    with pytest.raises(InputError, match=f"Option .*{key}"):
        run([claim("1")], roster("a"), ledger, **{key: -1})
    with pytest.raises(InputError, match=f"Option .*{key}"):
        assignment.reassign(ledger, "1", "a", roster=roster("a"), by="lead", reason="asked", **{key: -1})


def test_results_are_tables_in_a_notebook_in_which_users_text_stays_text(ledger):
    batch = run([claim("<b>1"), claim("2", required_skills="<b>rope")], roster("<b>a"), ledger)
    for result in batch, batch.summary, assignment.explain(ledger, "<b>1"), assignment.explain(ledger, "2"):
        page = result._repr_html_()
        assert "<table>" in page and "&lt;b&gt;" in page and "<b>" not in page
        assert len(repr(result).splitlines()) < 20
