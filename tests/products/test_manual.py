import re
from pathlib import Path

from seriatim.products import BUILT_IN
from seriatim_kernels.dsl.inputs import inputs_of


def test_every_key_of_every_product_is_in_the_manual():
    pages = (Path(__file__).parents[2] / "docs").glob("*products.md")
    rows = re.findall(
        r"^\| (`.*?) \|", "\n".join(page.read_text(encoding="utf-8") for page in pages), re.MULTILINE
    )
    listed = set(re.findall(r"`(.*?)`", " ".join(rows)))
    keys = {re.sub(r"\d", "2", key) for product in BUILT_IN.values() for key in inputs_of(product.policy)}
    assert keys <= listed
