"""What a run and its verification show in a terminal and in a notebook."""

import json

import seriatim
from cluster.rig import summary_of
from support import one_plan, small_demo


def test_the_demo_fits_on_a_screen_and_says_where_its_defaults_are(tmp_path):
    valuation = small_demo(tmp_path / "demo")
    printed = repr(seriatim.value(valuation, tmp_path / "run", progress=False))
    assert len(printed.splitlines()) <= 30
    assert "ILLUSTRATIVE" in printed
    assert "defaults, which summary.json, the report and `seriatim check` list" in printed
    assert summary_of(tmp_path / "run")["defaults_used"]["plans.term"]["mortality_multiplier"] == 1
    assert "mortality_multiplier = 1" in repr(seriatim.check(valuation))


def test_a_few_defaults_are_printed_and_a_users_names_stay_text():
    run = seriatim.value(one_plan(plan={"segment": "<b>"}))
    assert "policy_count = 1" in repr(run)
    html = run._repr_html_()
    assert "<table>" in html and "&lt;b&gt;" in html and "<b>" not in html


def test_a_verification_has_a_table_and_a_summary(value, out, digest):
    value(chunk_rows=60)
    verified = seriatim.verify(out)
    assert isinstance(verified, seriatim.Verification)
    assert json.loads(json.dumps(verified.summary())) == verified.summary()
    assert verified.summary().items() >= {"digest": digest, "chunks": 2, "files": 8, "recomputed": 0}.items()
    assert digest in repr(verified) and "<table>" in verified._repr_html_()
