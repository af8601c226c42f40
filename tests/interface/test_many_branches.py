"""An event with many `if`s is run in steps, which must mean what its Python means, at a linear cost."""

import linecache
import random

import pytest

from interface.snippets import Memory, Policy, as_recorded, event_of, in_python
from interface.test_plain_python import EQUAL
from seriatim import InputError, Product, ProductError
from seriatim_kernels.ir import record

TEST = "(x * {k}00 + year) % 3 > 1.5"

# Each is the lines outside the event, the event's first lines, the lines to repeat, and its last line.
SHAPES = {
    "plain": ("", "", f"if {TEST}:\n    paid += {{k}} * x", ""),
    "and, elif": ("", "", f"if {TEST} and x:\n    paid += 1\nelif not x > {{k}} / 400:\n    paid *= 0.9", ""),
    "temporaries": ("", "", f"if {TEST}:\n    part{{k}} = paid / 9\n    state.last += part{{k}}", ""),
    "early returns": (
        "",
        "",
        f"if {TEST}:\n    paid += 1\n    if x * 999 // 1 == {{k}}:\n"
        "        state.expenses = state.policies * paid\n        return",
        "",
    ),
    "helpers": (
        "def part(x, limit):\n    if x > limit:\n        return x\n    return -1",
        "",
        "paid += part(x, {k} / 400)",
        "",
    ),
    "lists": ("", "parts = [0, 1]", f"if {TEST}:\n    parts[{{k}} % 2] += x", "paid = max(parts)"),
    "arrays": ("", "", f"if {TEST}:\n    state.past[({{k}} + year) % 4] += x", "paid = state.past[1]"),
    "text and None": (
        "",
        "",
        f"kind, extra = 'a', None\nif {TEST}:\n    kind, extra = 'b', x\n"
        "if extra is not None:\n    paid += extra + len(kind)",
        "",
    ),
    "try": (
        "",
        "",
        "try:\n    paid += 1 / (month.index - {k})\nexcept ZeroDivisionError:\n    paid -= 1",
        "",
    ),
    "raise": ("", "", f"if {TEST}:\n    assert x < {{k}}, f'{{{{x}}}} is too high'\n    paid += 1", ""),
}
LOOPS = [
    "for k in range(40):\n    if x > k / 400:\n        continue\n"
    "    if year * k > 70:\n        break\n    paid += k",
    "paid = sum(k if (x * 100 * k) % 3 > 1 else -x for k in range(40))",
    "for k in range(8):\n    for j in range(5):\n        if x * k > j / 50:\n            paid += 1\n"
    "    else:\n        paid *= 1.1",
    "for k in range(40):\n    if x > k / 400:\n        paid += 1\n"
    "for n in range(3):\n    if n > year:\n        break\npaid += [7, 6, 5][n]",
]


def shaped(name, count):
    outside, first, repeated, last = SHAPES[name]
    lines = [outside, "---", "paid = 0", first, *(repeated.format(k=k + 1) for k in range(count)), last]
    return event_of("\n".join(lines) + "\npaid += state.last")


def recorded(event):
    return record.Recording(
        Product(name="own", standard="pv", policy=Policy, state=Memory, monthly=[event]), {}
    )


def assert_means_its_python(event):
    assert as_recorded(event) == pytest.approx(in_python(event), rel=1e-11, abs=1e-11)


@pytest.fixture
def only_in_steps(monkeypatch):
    monkeypatch.setattr(record, "FEW_PATHS", 0)
    monkeypatch.setattr(record, "MOST_PATHS", 0)


@pytest.mark.parametrize("name", SHAPES)
def test_forty_ifs_give_what_python_gives_in_a_graph_that_grows_in_proportion(name):
    assert len(recorded(shaped(name, 16)).formulas.nodes) < 2 * len(recorded(shaped(name, 8)).formulas.nodes)
    assert_means_its_python(shaped(name, 40))


@pytest.mark.parametrize("loop", LOOPS)
def test_forty_ifs_in_a_loop_give_what_python_gives(loop):
    assert_means_its_python(event_of(f"paid = 0\n{loop}"))


@pytest.mark.parametrize("snippet", [each for each in EQUAL if "\n" in each or " if " in each])
def test_steps_keep_the_meaning_of_each_construct(snippet, only_in_steps):
    assert_means_its_python(event_of(snippet))


def random_block(pick, depth, in_loop=False):
    def number():
        return pick.choice(["x", "year", "a", "b", "state.last", "box[0]", "0.5", "2", "helper(a, x)"])

    def condition():
        simple = [f"{number()} > {number()}" for _ in range(2)]
        return pick.choice(["{0}", "{0}", "not {0}", "{0} and {1}", "{0} or {1}"]).format(*simple)

    def inner(in_loop=in_loop):
        return [f"    {line}" for line in random_block(pick, depth - 1, in_loop)]

    lines = []
    for _ in range(pick.randint(1, 3)):
        target = pick.choice(["a", "b", "state.last", "box[0]"])
        match pick.randrange(6 if depth else 2):
            case 0:
                lines.append(f"{target} = {number()} / 2 - ({number()} if {condition()} else 1) / 4")
            case 1:
                leave = ["break", "continue"] * in_loop + ["state.expenses = state.policies * a; return"]
                lines += [f"{target} += 0.25", f"if {condition()}: {pick.choice(leave)}"]
            case 2 | 3:
                lines += [f"if {condition()}:", *inner(), *(["else:", *inner()] * pick.randrange(2))]
            case 4:
                lines += ["for _ in range(2):", *inner(in_loop=True)]
            case 5:
                lines += ["try:", "    b = min(abs(1 / (year - 2)), 3)", *inner()]
                lines += ["except ZeroDivisionError:", *inner(), "finally:", "    a -= 0.125"]
    return lines


@pytest.mark.parametrize("seed", range(15))
def test_steps_keep_the_meaning_of_random_events(seed, only_in_steps):
    helper = ["def helper(a, x):", "    if a > x:", "        return a - 1", "    return x", "---"]
    body = ["a, b, box = x, 1, [0]", *random_block(random.Random(seed), 2), "paid = a + 2 * b + 3 * box[0]"]
    assert_means_its_python(event_of("\n".join(helper + body)))


def test_an_event_that_needs_its_numbers_constant_is_still_run_whole():
    lines = ["n = 0", *(f"if x > {k / 100}:\n    n += 1" for k in range(7)), "paid = len(str(10**n))"]
    assert_means_its_python(event_of("\n".join(lines)))


def test_a_failure_among_many_ifs_names_its_line_and_value():
    lines = ["paid = 0", *(f"if x > {k / 400}:\n    paid += 1" for k in range(40))]
    lines += ["if paid > 27:\n    raise ValueError(f'{paid} is too many')"]
    with pytest.raises(InputError, match=r"ValueError: \d\d is too many\n.*\n    raise ValueError"):
        as_recorded(event_of("\n".join(lines)))


def test_source_that_was_edited_after_it_ran_is_never_used(only_in_steps):
    event = event_of("paid = 0\nfor k in range(40):\n    if x > k:\n        paid += 1")
    size, time, lines, name = linecache.cache["snippet.py"]
    linecache.cache["snippet.py"] = size, time, [line.replace("+= 1", "-= 1") for line in lines], name
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(ProductError, match="as a function in a file"),
    ):
        patch.setattr(record, "MOST_PATHS_IN_STEPS", 100)
        recorded(event)
