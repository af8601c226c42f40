"""Inputs that are words: the table, fund or choice that each row names, and the number it stands for."""

from collections.abc import Callable
from string import Formatter

from seriatim.inputs.basis import Basis, name_key
from seriatim.inputs.inforce.coded import Coded, Floats, constant
from seriatim.inputs.plans import Plan, fields_in
from seriatim.inputs.reading import column_name
from seriatim_kernels.interface.inputs import Input

Words = Coded[str | None]


def planned_word(plans: Coded[Plan], key: str, words_of: Callable[[str], Words]) -> Words:
    """A name such as vbt_{sex}_{smoker} is spelt out from each row's cells."""
    templates = plans.map(lambda plan: value if isinstance(value := plan.values.get(key), str) else None)
    fields = list(dict.fromkeys(field for each in templates.values for field in fields_in(each or "")))
    cells: Coded[tuple[str | None, ...]] = constant(())
    for field in fields:
        cells = cells.beside(words_of(field)).map(lambda words: (*words[0], words[1]))

    def spelt(template: str | None, words: tuple[str | None, ...]) -> str | None:
        if not template or not fields_in(template):
            return template
        # A blank must not happen to spell another table's name.
        return "".join(
            text if field is None else text + (words[fields.index(column_name(field))] or f"<blank {field}>")
            for text, field, _, _ in Formatter().parse(template)
        )

    return templates.beside(cells).map(lambda pair: spelt(*pair))


def first_word(given: Words, otherwise: Words) -> Words:
    if None not in given.values:
        return given
    return given.beside(otherwise).map(lambda words: words[1] if words[0] is None else words[0])


def numbers_for(words: Words, rule: Input, basis: Basis) -> Floats:
    numbers = rule.choices or {name: float(i) for i, name in enumerate(basis.names(rule.kind))}
    known = {name_key(rule.kind, name): number for name, number in numbers.items()}
    return words.numbers(lambda word: None if word is None else known.get(name_key(rule.kind, word)))
