"""The products that a valuation can use, each recorded once for each set of features that it is used with."""

from collections.abc import Iterable, Mapping
from typing import Any

from seriatim.errors import InputError, suggestion
from seriatim.inputs.plans import Keys
from seriatim.inputs.product_files import product_file, run_file
from seriatim.io import storage
from seriatim_kernels import Product, ProductError
from seriatim_kernels.dsl.inputs import groups_of, inputs_of
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.products import BUILT_IN


class Catalogue:
    def __init__(self) -> None:
        self.products: list[Product] = list(BUILT_IN.values())
        self.formulas: list[Formulas] = []
        self.sources: list[str] = []
        self.recordings: list[Recording] = []
        self._files: dict[str, dict[str, Any]] = {}
        self._keys: dict[type | None, Keys] = {}
        self._positions: dict[object, int] = {}

    def find(self, given: object) -> Product:
        """What a plan's `product` stands for."""
        if named := product_file(given):
            given = self._in_file(*named)
        product = BUILT_IN.get(given.strip().lower()) if isinstance(given, str) else given
        if not isinstance(product, Product):
            raise InputError(f"{given} is not a product; {suggestion(str(given), BUILT_IN)}")
        if product not in self.products:
            self.products.append(product)
        return product

    def keys(self, product: Product | None) -> Keys:
        """For None, those of every product: a plan's rows may each name their own."""
        declared = product.policy if product else None
        if declared not in self._keys:
            policies = [declared] if declared else [each.policy for each in self.products]
            inputs = {key: rule for policy in policies for key, rule in inputs_of(policy).items()}
            tables = frozenset(name for policy in policies for name in groups_of(policy))
            self._keys[declared] = Keys(inputs, tables)
        return self._keys[declared]

    def missing_yields(self, product: Product, features: Mapping[str, str]) -> list[str]:
        """Other inputs may come as columns, but the formulas cannot be recorded without these."""
        tables = {"", *features, *(name for name, table in groups_of(product.policy).items() if table.always)}
        return [
            key
            for key, rule in self.keys(product).inputs.items()
            if rule.kind == "yield"
            and key.rpartition(".")[0] in tables
            and not features.get(key, rule.default)
        ]

    def position(self, product: Product, features: Mapping[str, str]) -> int | None:
        """Among `formulas`; None if they cannot be recorded for want of a yield."""
        keys = self.keys(product)
        own = {key: value for key, value in features.items() if key in keys.tables or key in keys.inputs}
        variant = (self.products.index(product), *own.items())
        if variant not in self._positions:
            if self.missing_yields(product, own):
                return None
            try:
                recording = Recording.of(product, own)
            except ProductError as error:
                raise InputError(str(error)) from None
            self._positions[variant] = len(self.formulas)
            self.formulas.append(recording.formulas)
            self.sources.append(recording.source)
            self.recordings.append(recording)
        return self._positions[variant]

    def admit_all(self, of_plans: Iterable[Mapping[str, str]]) -> None:
        """Record each product with each plan's features, for rows that name their own product."""
        for features in dict.fromkeys(tuple(features.items()) for features in of_plans):
            for product in {product.name.casefold(): product for product in self.products}.values():
                if self.position(product, dict(features)) is None and features:
                    missing = self.missing_yields(product, dict(features))[0]
                    if "." in missing:
                        raise InputError(f"{missing} is required of a plan that writes that table")

    def _in_file(self, file: str, name: str) -> Product:
        location = storage.absolute(file)
        if location not in self._files:
            self._files[location] = run_file(location)
        defined = {key: value for key, value in self._files[location].items() if isinstance(value, Product)}
        if name not in defined:
            own = [key for key, product in defined.items() if product not in BUILT_IN.values()]
            problem = (
                f"has no product {name}" if name else "must be followed by a colon and the product's name"
            )
            raise InputError(f"{storage.redact(file)} {problem}; {suggestion(name, own)}")
        return defined[name]
