"""The registry finds the products that a valuation names, and records their formulas."""

import linecache
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from seriatim.errors import InputError, suggestion
from seriatim.inputs.valuation import parse_product_file
from seriatim.io import storage
from seriatim.io.files import read_text
from seriatim_kernels import Product, ProductError
from seriatim_kernels.dsl.inputs import Input, groups_of, inputs_of
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.products import BUILT_IN


class PlanKeys(NamedTuple):
    """These are the keys that a plan may write. An input in a table is named `table.input`."""

    inputs: dict[str, Input]
    tables: frozenset[str]


class ProductRegistry:
    """A registry starts with the built-in products, and gains the user's own as plans name them.

    A product's formulas depend on the features that a plan uses, so it is recorded once for each set of them.
    """

    def __init__(self) -> None:
        self.products: list[Product] = list(BUILT_IN.values())
        self.recordings: list[Recording] = []
        self._positions: dict[object, int] = {}
        self._products_in = cache(_products_in)
        self._keys_of: Callable[..., PlanKeys] = cache(_keys_of)

    @property
    def formulas(self) -> tuple[Formulas, ...]:
        return tuple(recording.formulas for recording in self.recordings)

    @property
    def sources(self) -> list[str]:
        return [recording.source for recording in self.recordings]

    def find(self, given: object) -> Product:
        """Return the product that a plan gives as a built-in name, as `file.py:name` or as an object."""
        if in_file := parse_product_file(given):
            given = self._find_in_file(*in_file)
        product = BUILT_IN.get(given.strip().lower()) if isinstance(given, str) else given
        if not isinstance(product, Product):
            raise InputError(f"{given} is not a product; {suggestion(str(given), BUILT_IN)}")
        if product not in self.products:
            self.products.append(product)
        return product

    def keys(self, product: Product | None = None) -> PlanKeys:
        """Return the keys of a product, or of all products for a plan whose rows name their own."""
        return self._keys_of(*(each.policy for each in ([product] if product else self.products)))

    def missing_yields(self, product: Product, features: Mapping[str, str]) -> list[str]:
        """Return the yields that a plan has yet to name. Unlike other inputs, they cannot come as columns."""
        tables = {"", *features, *(name for name, table in groups_of(product.policy).items() if table.always)}
        return [
            key
            for key, rule in self.keys(product).inputs.items()
            if rule.kind == "yield"
            and key.rpartition(".")[0] in tables
            and not features.get(key, rule.default)
        ]

    def record(self, product: Product, features: Mapping[str, str]) -> int | None:
        """Return the position of the formulas with these features, or None if they lack a yield."""
        keys = self.keys(product)
        own = {key: value for key, value in features.items() if key in keys.tables or key in keys.inputs}
        variant = (self.products.index(product), *own.items())
        if variant not in self._positions:
            if self.missing_yields(product, own):
                return None
            try:
                self.recordings.append(Recording.of(product, own))
            except ProductError as error:
                raise InputError(str(error)) from None
            self._positions[variant] = len(self.recordings) - 1
        return self._positions[variant]

    def record_all(self, features_of_plans: Iterable[Mapping[str, str]]) -> None:
        """Record every product with every plan's features, since a row may name any product."""
        by_name = {product.name.casefold(): product for product in self.products}
        for features in map(dict, dict.fromkeys(tuple(each.items()) for each in features_of_plans)):
            for product in by_name.values():
                if self.record(product, features) is None and features:
                    missing = self.missing_yields(product, features)[0]
                    if "." in missing:
                        raise InputError(f"{missing} is required of a plan that writes that table")

    def _find_in_file(self, file: str, name: str) -> Product:
        defined = self._products_in(storage.absolute(file))
        if name in defined:
            return defined[name]
        own = [key for key, product in defined.items() if product not in BUILT_IN.values()]
        problem = f"has no product {name}" if name else "must be followed by a colon and the product's name"
        raise InputError(f"{storage.redact(file)} {problem}; {suggestion(name, own)}")


def product_labels(products: Iterable[Formulas]) -> list[str]:
    """Return a distinct label for each product, made of its name and features, and a number if need be."""
    names = [
        " + ".join([product.name, *(series or table for table, series in product.features.items())])
        for product in products
    ]
    return [
        f"{name} ({names[:i].count(name) + 1})" if name in names[:i] else name for i, name in enumerate(names)
    ]


def _keys_of(*policy_classes: type) -> PlanKeys:
    inputs = {key: rule for policy in policy_classes for key, rule in inputs_of(policy).items()}
    return PlanKeys(inputs, frozenset(name for policy in policy_classes for name in groups_of(policy)))


def _products_in(location: str) -> dict[str, Product]:
    """Run a user's file and return its products. An import would keep the old code after an edit."""
    source, file = read_text(location), storage.redact(location)
    # Messages and the manifest must quote the text that ran, even if the file changes afterwards.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, object] = {"__name__": "seriatim_product_file", "__file__": file}
    try:
        exec(compile(source, file, "exec", dont_inherit=True), namespace)
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file]
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and not lines:
            lines, problem = [error.lineno], error.msg
        line = (lines[-1] if lines else None) or 1
        code = linecache.getline(file, line).strip()
        raise InputError(f"{problem}\n  {file}, line {line}\n    {code}") from None
    return {name: value for name, value in namespace.items() if isinstance(value, Product)}
