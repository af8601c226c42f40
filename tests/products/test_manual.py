"""The manual, `help` and a notebook describe the products, and an editor can follow the examples."""

import pydoc
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from seriatim.products import BUILT_IN, payout_annuity, term
from seriatim_kernels.dsl.policy import inputs_of

ROOT = Path(__file__).parents[2]


def test_every_key_of_every_product_is_in_the_manual():
    pages = [*(ROOT / "docs").glob("*products.md"), ROOT / "docs/reinsurance.md"]
    rows = re.findall(
        r"^\| (`.*?) \|", "\n".join(page.read_text(encoding="utf-8") for page in pages), re.MULTILINE
    )
    listed = set(re.findall(r"`(.*?)`", " ".join(rows)))
    keys = {re.sub(r"\d+", "2", key) for product in BUILT_IN.values() for key in inputs_of(product.policy)}
    assert {re.sub(r"^(yrt|coinsurance)_2", r"\1", key) for key in keys} <= listed


def test_help_lists_a_products_keys_and_state():
    text = pydoc.render_doc(term, renderer=pydoc.plaintext)
    for line in (
        "lapse_rate (by policy year, required): annual",
        "premium_mode (single | monthly | quarterly | semiannual | annual, required with premium)",
        "post_level.keep_profit (default false)",
        "post_level.interest (default 0.04)",
        "arrears (balance)",
        "premiums (cash flow in, at the start of the month)",
    ):
        assert line in text
    assert "payment_mode" not in text


def test_a_product_is_a_short_table_in_a_notebook():
    html = replace(payout_annuity, name="<b>")._repr_html_()
    rows = dict(re.findall(r"<tr><th.*?>(.*?)</th><td.*?>(.*?)</td>", html))
    assert rows["maturity events"] == "pay_last_period"
    assert rows["outputs"] == "annuity_payments"
    assert "payment_mode" in rows["required keys"] and "in_arrears" in rows["other keys"]
    assert len(rows) < 10 and "&lt;b&gt;" in html and "<b>" not in html


MISTAKES = """
def mistaken(policy: Tempted, month: Month, state: LoyalState) -> None:
    state.loyalty_bonsu = policy.tempting_yeild
rate("misspelt", hihg=0.2)
variable_annuity.replace("die", with_=[], polcy=Tempted)
"""


def test_mypy_accepts_the_manuals_examples_and_finds_mistakes_in_them(tmp_path):
    page = (ROOT / "docs/writing-products.md").read_text(encoding="utf-8")
    examples = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    (tmp_path / "example.py").write_text(examples + MISTAKES, encoding="utf-8")
    # With the project's own options, mypy reuses the cache that `make lint` left.
    command = [sys.executable, "-m", "mypy", str(tmp_path / "example.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r'error: .*?(?:attribute|argument) "(\w+)"', done.stdout)
    assert sorted(errors) == ["hihg", "loyalty_bonsu", "polcy", "tempting_yeild"], done.stdout + done.stderr
    assert done.stdout.count("error:") == 4, done.stdout


def test_help_lists_every_event_however_many_there_are():
    shown = pydoc.render_doc(payout_annuity, renderer=pydoc.plaintext)
    assert "pay_annuity, pay_expenses, set_mortality_rate, die, wait_for_last_death" in shown
