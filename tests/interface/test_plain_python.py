"""An event gives what plain Python gives, or it is refused before the run."""

import re

import pytest

from interface.snippets import as_recorded, event_of, in_python
from seriatim import InputError

EQUAL = [
    # Arithmetic and functions.
    "face / 1000 * 1.03 ** (year - 1)",
    "(1 + x) ** 12 - 1",
    "(1 + abs(x)) ** (1 / 12) + pow(1.04, -month.index / 12) + math.pow(2, x)",
    "math.exp(-0.03 * month.index / 12) * math.log(1 + x) + math.sqrt(face)",
    "math.log(face, 10)",
    "1 / (1 + math.exp(-40 * x))",
    "np.exp(x) + np.log(face) + np.sqrt(year) + np.abs(x)",
    "math.floor(x * 100 + 0.5) / 100 + math.ceil(x * 10)",
    "x // 0.01 + x % 0.01 + year // 0.1 + year % 0.1",
    "-month.index // 5 + -month.index % 7 + month.index % -4 + 7 // year + 7 % year",
    "sum(divmod(month.policy_month, 12))",
    "monthly(x) + monthly_growth(x) + clamp(x, -0.02, 0.03)",
    "1000 * month.q(policy.mortality_table) * policy.load",
    "month.total_return(policy.fund) - x",
    "math.prod([1 + x, 1 - x, year]) + math.pi",
    "functools.reduce(operator.mul, [x, year, 2])",
    "sum(0.97 ** k * x for k in range(12))",
    "min(face, 50_000) + max([x, 0, -x / 2]) + max(k * x for k in (1, -1))",
    "max(x, -0.02, key=abs)",
    "sorted([x, 0.01, -0.01])[1]",
    "statistics.median([x, 0, 0.02])",
    "np.maximum(x, 0) + np.minimum(x, 0.01) + np.clip(x, -0.01, 0.01)",
    "np.where(x > 0, x, 0.5)",
    "np.dot([0.6, 0.4], [x, 0.003]) + np.sum([x, 1])",
    "np.isscalar(x) + np.isscalar(policy.smoker)",
    "from math import exp\npaid = exp(x)",
    "np.polyval([1, 2, 3], x)",
    "np.float64(2) * x + np.int64(3) * year",
    "math.erf(9 * x) + math.erfc(x) + math.tanh(x) + math.log1p(x) + math.expm1(x) + math.log10(face)",
    "np.log1p(x) + np.expm1(x) + np.tanh(x) + np.square(x) + np.sign(x) + np.power(1 + x, 3)",
    "np.floor(90 * x) + np.ceil(90 * x) + np.trunc(90 * x) + math.trunc(90 * x) + math.fabs(x)",
    "round(year / 2) + np.rint(90 * x) + np.round(x, 2) + np.round(face / 7, -1)",
    "np.fmax(x, 0) + np.fmin(x, np.nan) + np.clip(x, 0, None) + np.clip(x, max=0.01)",
    "math.isnan(x) + 2 * np.isfinite(x) + 4 * math.isinf(x)",
    "scipy.special.erf(x) + scipy.special.ndtr(20 * x) + scipy.special.expit(x)",
    "norm.cdf(20 * x) + scipy.stats.norm.sf(x, 0.01, 0.05) + norm.pdf(x, scale=0.1)",
    "statistics.NormalDist().cdf(x) + statistics.NormalDist(0.01, 0.1).pdf(x)",
    "np.interp(month.age, [41, 50, 65], [1, 2, 7]) + np.interp(x, [0, 0.05], [year, 1], left=3, right=-3)",
    "np.interp(x, np.linspace(-0.1, 0.1, 41), np.arange(41) ** 2)",
    "np.searchsorted([0, 0.07], x) + 3 * np.searchsorted(np.arange(-20, 20) / 100, x, side='right')",
    "NORMAL = statistics.NormalDist(0, 0.1)\n---\nNORMAL.cdf(x) + norm.cdf([0, 1])[1] * norm(1).ppf(0.9)",
    "np.select([x < 0, year > 1], [x, 2], default=5)",
    "np.maximum(x * np.array([1, -2, 3]), 0).sum() + np.mean(np.array([1, 2]) - x)",
    "np.exp(np.array([x, -x])) @ np.array([1, 2])",
    # Arrays in the state.
    "paid = state.past[-1]\nstate.past = np.roll(state.past, 1)\nstate.past[0] = x",
    "paid = state.past[month.index % 4]\nstate.past[month.index % 4] = x",
    "state.past[-year] += x\npaid = state.past[year - 1] + max(state.past) + np.dot(state.past, range(4))",
    "state.past[1:] = state.past[:-1]\nstate.past[0] = x\npaid = state.past.mean() + state.past.max()",
    "state.past += 1\nstate.past *= np.where(state.past > 3, x, 1.5)\npaid = np.cumsum(state.past)[2]",
    "old = state.past\nstate.past = np.append(old[1:], x)\npaid = old[0] + np.clip(state.past, 0, 1).sum()",
    "state.past[2] = x\ntry:\n    paid = state.past[2 * year]\nexcept IndexError:\n    paid = 9",
    # Conditions.
    "((x > 0) & (year > 1)) + 2 * ((x > 0.02) | policy.smoker) + 4 * ((x < 0) ^ (year == 2))",
    "3 if (x > 0) & ~policy.smoker | (year > 2) & True else 4",
    "np.logical_and(x, year > 1) + 2.0 * np.logical_or(x > 0, policy.smoker) + 4 * np.logical_not(x)",
    "5 if policy.smoker else 2",
    "2 + 3 * policy.smoker + (policy.band == 2)",
    "policy.smoker == True",
    "(x > 0) + (x >= 0) - (not x)",
    "x or 0.5",
    "year > 1 and x",
    "1 if 45 <= month.age < 65 else 0",
    "1 if year in (1, 3) else 0",
    "1 if month.policy_month % 12 not in [0, 6] else 0",
    "any(x > limit for limit in (0.05, 0.1)) + all([x > 0, year > 1])",
    "bool(x) + (x is None)",
    "1 / x if x else 0",
    "math.log(x) if x > 0 else 0",
    "x > 0 and math.log(x) > -3",
    "math.sqrt(max(x, 0)) + max(x, 0) ** 1.5",
    "next(rate for limit, rate in [(1e4, 3), (1e5, 2), (math.inf, 1)] if face < limit)",
    "[0.07, 0.05, 0.02][bisect.bisect([50, 65], month.age)]",
    "getattr(policy, 'rider_fee', 4) + hasattr(policy, 'smoker')",
    """
    match policy.band:
        case 1:
            paid = 10
        case _:
            paid = 20
    """,
    """
    paid = 0
    for limit in (1, 2):
        if year <= limit:
            break
        paid += 1
    """,
    """
    paid = 0.5
    for _ in range(4):
        paid -= (paid * paid - 1 - x) / (2 * paid)
    """,
    # Exceptions that Python would catch, or that no row meets.
    """
    try:
        paid = 1 / x
    except ZeroDivisionError:
        paid = 7
    """,
    """
    try:
        paid = face % (year - 2) + face // (year - 1)
    except:
        paid = -1
    """,
    """
    try:
        paid = math.log(x)
    except ValueError:
        paid = 0
    else:
        paid += math.sqrt(x)
    finally:
        paid += 1
    """,
    """
    paid = 3
    with contextlib.suppress(ValueError):
        paid = math.sqrt(x)
    """,
    """
    try:
        paid = min(math.exp(2e4 * x), 5)
    except OverflowError:
        paid = 9
    """,
    """
    def ratio(a, b):
        return a / b
    ---
    try:
        paid = ratio(face, month.index)
    except ArithmeticError:
        paid = 0
    """,
    """
    try:
        if x < 0:
            raise ValueError("a loss")
        paid = x
    except ValueError:
        paid = 1
    """,
    """
    if face < 0:
        raise ValueError(f"the face amount {face:,.0f} is negative")
    paid = face
    """,
    """
    assert -1 < x < 1, "returns are decimals, not " + str(x)
    paid = x
    """,
    """
    if policy.band == 1:
        paid = 1
    elif policy.band == 2:
        paid = 2
    else:
        raise NotImplementedError
    """,
    """
    if policy.band == 1:
        paid = 1
    elif policy.band == 2:
        paid = 2
    """,
    # Fixed data and helpers outside the event, and what carries on in the state.
    """
    RATES = {1: 0.07, 2: 0.05}
    ---
    sum(rate * (year == key) for key, rate in RATES.items())
    """,
    """
    WEIGHTS = np.array([0.5, 0.3, 0.2])
    ---
    sum(weight * x**k for k, weight in enumerate(WEIGHTS))
    """,
    """
    @dataclasses.dataclass
    class Basis:
        floor: float = 0.01
        def credit(self, rate):
            return max(rate, self.floor)
        def simulate(self):
            return random.random()
    BASIS = Basis()
    ---
    BASIS.credit(x)
    """,
    """
    class Band(enum.IntEnum):
        LOW = 1
    ---
    5 if policy.band == Band.LOW else 1
    """,
    """
    @functools.cache
    def annuity(years):
        return sum(1.04**-k for k in range(years))
    ---
    annuity(10) * x
    """,
    """
    capped = functools.partial(min, 0.02)
    Terms = collections.namedtuple("Terms", "cap floor")
    ---
    max(capped(x), Terms(0.1, 0).floor)
    """,
    """
    def scaled(by):
        return lambda value: math.exp(value) * by
    double = scaled(2)
    ---
    double(x)
    """,
    """
    parts = {"fee": 1}
    parts["gain"] = max(x, 0)
    paid = sum(parts.values())
    """,
    """
    paid = 0
    def add(amount):
        nonlocal paid
        paid += amount
    add(x), add(year)
    """,
    """
    paid = x - state.last
    state.last = x
    """,
    """
    state.last = state.last + 1 if x < 0 else 0
    paid = state.last >= 2
    """,
    "sum(getattr(policy, f'{name}_amount') for name in ['face'])",
]

GRID = """\
from scipy.interpolate import RegularGridInterpolator
KEYS, VALUES = ([-0.06, 0, 0.01, 0.09], [41, 50, 64.5, 65]), np.sqrt(np.arange(16)).reshape(4, 4)
line = RegularGridInterpolator(KEYS, VALUES)
---
"""

TEXT, LOOK_UP, TYPE = "cannot be turned into text", "use look_up", "type cannot be tested"
INT = r"int\(\) cannot take it; write math.trunc"
OUTSIDE, RANDOM, DIFFERS = "outside the state", "random numbers or the time", "as ordinary Python it sets"
RARELY = "if face == 12345:"
"""No row of the block meets this, so only the recording can see what is under it."""

REFUSED = [
    ("{'1': 216}.get(str(year), 0)", TEXT),
    ("{'year_1': 216}.get(f'year_{year}', 0)", TEXT),
    ("{'1': 216}.get('{:.0f}'.format(year), 0)", TEXT),
    ("{'1': 216}['%s' % year]", TEXT),
    ("len(repr(face))", TEXT),
    ("str(policy.smoker) == 'True'", TEXT),
    ("'x' in str(policy.fund)", TEXT),
    (f"paid = 0\n{RARELY}\n    paid = str(year) == '1'", TEXT),
    ("print(x)\npaid = x", "seriatim.trace"),
    ("{1: 216}.get(year, 0)", LOOK_UP),
    ("{'1': 216}.get('%d' % year, 0)", f"{TEXT}|{INT}"),
    ("year in {1, 2}", LOOK_UP),
    ("[7, 6, 5][year - 1]", LOOK_UP),
    ("np.array([7, 6, 5])[year - 1]", LOOK_UP),
    ("sum(1 for _ in range(year))", LOOK_UP),
    ("int(x * 100)", INT),
    ("float(x)", r"leave out float\(\)"),
    ("weights = np.zeros(2)\nweights[0] = x\npaid = 1", "a list or an Array"),
    ("math.sin(x)", "math.sin is not available in an event; write it with"),
    ("math.isclose(x, 0)", "math.isclose is not available"),
    ("scipy.special.gamma(x)", "gamma is not available"),
    ("norm.ppf(x)", "norm.ppf is not available"),
    ("interp(x, [0, 0.1, 0.1], [1, 2, 3])", "each greater than the one before"),
    ("interp(x, [0, 40 / month.age, 0.9], [1, 2, 3])", "P1.*each greater than the one before"),
    ("look_up(x, [0, 0.1], [1, 2, 3])", "2 keys, but 3 values"),
    ("look_up(x, [0, 0.1], [1, 2])", "below the first key"),
    ("interp2d(x, year, [0, 1], [1, 2], [[1, 2], [3]])", "2 keys, but 1 values"),
    ("state.past[2 * year]", "month 11.*IndexError.*whole number from -4 to 3"),
    ("state.past[year / 2]", "IndexError"),
    ("state.past = 0\npaid = 1", r"holds 4 values.*state.past\[:\] = x"),
    ("state.past = [1, 2]\npaid = 1", "holds 4 values"),
    ("functools.cache(lambda value: value)(x)", LOOK_UP),
    ("try:\n    paid = [7, 6, 5][year - 1]\nexcept Exception:\n    paid = 0", LOOK_UP),
    ("try:\n    paid = {1: 7}[year]\nexcept (KeyError, TypeError):\n    paid = 0", LOOK_UP),
    (f"paid = 0\n{RARELY}\n    try:\n        paid = int(x)\n    except:\n        pass", INT),
    ("paid = 0\nwith contextlib.suppress(BaseException):\n    paid = round(x, 2)", "write np.round"),
    ("try:\n    paid = int(x)\nexcept TypeError:\n    raise ValueError('no')", INT),
    ("try:\n    paid = np.sin(x)\nexcept Exception:\n    paid = 0", "sin is not available"),
    ("face.is_integer()", "is_integer is not available"),
    ("x > 0 & year > 1", "& takes only comparisons and flags; put each comparison in brackets"),
    ("~x", "~ takes only"),
    ("policy.band == 'low'", "a choice as its number"),
    ("policy.fund.startswith('x')", "cannot be compared"),
    ("try:\n    paid = {'x': 1}[policy.fund]\nexcept Exception:\n    paid = 0", "cannot be compared"),
    ("getattr(state, 'scratch', 0)", "has not been set"),
    ("type(x) is float", TYPE),
    ("type(year).__name__ == 'int'", TYPE),
    ("x.__class__ is float", TYPE),
    ("isinstance(x, numbers.Number)", TYPE),
    (f"paid = 0\n{RARELY}\n    paid = isinstance(x, float)", TYPE),
    ("match x:\n    case float():\n        paid = 1\n    case _:\n        paid = 0", TYPE),
    ("policy.smoker is True", "`if x:`"),
    ("sum(1 for each in [policy.smoker] if each is False)", "`if x:`"),
    ("YES = True\n---\npolicy.smoker is YES", DIFFERS),
    ("class Is:\n    def real(self, x):\n        return type(x) is float\n---\nIs().real(x)", DIFFERS),
    ("hasattr(x, '__len__') + hasattr(x, '__index__')", DIFFERS),
    ("np.add(x > 0, year > 0) * 1", DIFFERS),
    ("1 / x", "ZeroDivisionError"),
    ("1 / x > 5", "ZeroDivisionError"),
    ("face % month.index > 5", "ZeroDivisionError"),
    ("1 if math.log(x) < -3 else 0", "math domain error"),
    ("1 if math.sqrt(x) > 0.1 else 0", "math domain error"),
    ("1 if x**0.5 > 0.1 else 0", "complex"),
    ("min(math.exp(face), 1)", "OverflowError"),
    (
        "if month.age > 60:\n    raise ValueError(f'age {month.age:.0f} is too old')\npaid = 1",
        "P2.*64 is too old",
    ),
    ("if x < 0:\n    sys.exit('a loss')\npaid = 1", "a loss"),
    ("raise NotImplementedError('to do')\npaid = 1", "to do"),
    ("LAST = {}\n---\npaid = LAST.get('x', 0)\nLAST['x'] = x", f"LAST, which is {OUTSIDE}"),
    ("SEEN = collections.deque([0], 3)\n---\npaid = SEEN[-1]\nSEEN.append(x)", OUTSIDE),
    ("SEEN = np.zeros(1)\n---\nSEEN[0] += 1\npaid = SEEN[0]", OUTSIDE),
    ("peak = 0\n---\nglobal peak\npaid = peak = max(peak, x)", OUTSIDE),
    ("memory = types.SimpleNamespace(x=0)\n---\npaid, memory.x = memory.x, x", OUTSIDE),
    ("class Memory:\n    x = 0\n---\npaid, Memory.x = Memory.x, x", OUTSIDE),
    ("paid, pay.last = getattr(pay, 'last', 0), x", OUTSIDE),
    ("def lag(x, seen=[0]):\n    seen.append(x)\n    return seen[-2]\n---\nlag(x)", OUTSIDE),
    (f"HIT = {{'yes': 0}}\n---\npaid = HIT['yes']\n{RARELY}\n    HIT['yes'] = 1", OUTSIDE),
    (
        """
        class Average:
            def __init__(self):
                self.seen = []
            def add(self, x):
                self.seen.append(x)
                return sum(self.seen) / len(self.seen)
        average = Average()
        ---
        average.add(x)
        """,
        OUTSIDE,
    ),
    (
        """
        def counter(n=0):
            def count():
                nonlocal n
                n += 1
                return n
            return count
        count = counter()
        ---
        count()
        """,
        OUTSIDE,
    ),
    ("TICKS = itertools.count()\n---\nnext(TICKS)", "is an iterator"),
    ("random.random()", RANDOM),
    ("random.random() < 1e-9", RANDOM),
    ("np.random.normal(0, 0.01)", RANDOM),
    ("rng = np.random.default_rng(1)\n---\nrng.normal()", RANDOM),
    ("from random import gauss, random\n---\nrandom()", RANDOM),
    ("from numpy.random import normal\n---\nnormal()", RANDOM),
    ("import random as draws\npaid = draws.random()", RANDOM),
    ("time.time()", RANDOM),
    ("statistics.NormalDist().samples(1)[0]", DIFFERS),
    ("datetime.datetime.now().microsecond", RANDOM),
    ("from datetime import date\n---\ndate.today().year", RANDOM),
]


@pytest.mark.parametrize("snippet", EQUAL)
def test_an_event_gives_what_plain_python_gives(snippet):
    assert as_recorded(event_of(snippet)) == pytest.approx(in_python(event_of(snippet)), rel=1e-12, abs=1e-12)


@pytest.mark.parametrize(
    ("snippet", "same"),
    [
        ("5 if ~(x > 0) else 2", "2 if x > 0 else 5"),
        ("def but(a):\n    return ~a\n---\nbut(x > 0 and not year > 1) * 3", "3 * (x <= 0 or year > 1)"),
        ("where(x > 0, x, year)", "x if x > 0 else year"),
        ("normal_cdf(30 * x) + normal_pdf(30 * x)", "norm.cdf(30 * x) + norm.pdf(30 * x)"),
        ("Array(range(10, 50))[month.index]", "10 + month.index"),
        ("CHARGES = Array([7, 6, 5])\n---\nCHARGES[year - 1]", "8 - year"),
        ("look_up(x, [-math.inf, 0, 0.07], [face, 2, 3])", "[face, 2, 3][np.digitize(x, [0, 0.07])]"),
        ("look_up(month.age, range(0, 120, 2), np.arange(60) ** 2)", "(month.age // 2) ** 2"),
        (
            "interp(x, [-0.05, 0, year / 20], [face, 1, 2])",
            "np.interp(x, [-0.05, 0, year / 20], [face, 1, 2])",
        ),
        (
            "look_up2d(month.age, x, [0, 41, 65], [-1, 0], [[1, 2], [3, 4], [5, 6]])",
            "1 + 2 * (month.age >= 41) + 2 * (month.age >= 65) + (x >= 0)",
        ),
        (
            f"{GRID}interp2d(x, month.age, *KEYS, VALUES)",
            f"{GRID}line(np.clip([x, month.age], [-0.06, 41], [0.09, 65])).item()",
        ),
    ],
)
def test_the_languages_own_functions_agree_with_python_numpy_and_scipy(snippet, same):
    assert as_recorded(event_of(snippet)) == pytest.approx(in_python(event_of(same)), rel=1e-12, abs=1e-12)


@pytest.mark.parametrize(("snippet", "reason"), REFUSED)
def test_an_event_that_cannot_is_refused_with_its_name_and_line(snippet, reason):
    with pytest.raises(InputError, match=reason) as raised:
        as_recorded(event_of(snippet))
    assert re.search(r"pay of product own: .*\n  snippet\.py, line \d+\n    \S", str(raised.value))
