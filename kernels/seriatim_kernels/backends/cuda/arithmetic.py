"""Define the C++ functions that generated CUDA kernels call, which do what those of cpu/arithmetic.py do.

The compiler is told not to fuse a multiplication with an addition, so the bits are the CPU's. Only the
functions of CUDA's maths library, such as `pow` and `exp`, may differ in their last bits.
"""

from seriatim_kernels.backends.expressions import LIBRARY_FUNCTIONS
from seriatim_kernels.backends.roots import FITS, HIGHEST, USUAL, WIDEST
from seriatim_kernels.exact import COARSE, FINE

OPTIONS = ("--fmad=false", "--std=c++17")

_OPERATIONS = """\
// These must be constant expressions, since a product's own table may hold them.
#undef INFINITY
#undef NAN
#define INFINITY __builtin_bit_cast(double, 0x7ff0000000000000)
#define NAN __builtin_bit_cast(double, 0x7ff8000000000000)
#define INLINE __device__ __forceinline__

typedef long long Index;
typedef unsigned long long Bits;
INLINE Bits bits(double a) { return __double_as_longlong(a); }

INLINE double negate(double a) { return -a; }
INLINE double add(double a, double b) { return a + b; }
INLINE double subtract(double a, double b) { return a - b; }
INLINE double multiply(double a, double b) { return a * b; }
INLINE double divide(double a, double b) { return a / b; }
INLINE double less(double a, double b) { return a < b; }
INLINE double at_most(double a, double b) { return a <= b; }
INLINE double equal(double a, double b) { return a == b; }
INLINE double unequal(double a, double b) { return a != b; }
INLINE double choose(double condition, double a, double b) { return condition != 0.0 ? a : b; }

// Unlike fmin and fmax, these pass a NaN on. Where neither is less, the union of the bits does that,
// and also puts -0 below 0.
INLINE double minimum(double a, double b) {
    return __longlong_as_double((b < a ? 0 : bits(a)) | (a < b ? 0 : bits(b)));
}
INLINE double maximum(double a, double b) { return -minimum(-a, -b); }

// CUDA's pow misses even 3 ** 1 and 2 ** 11 by a bit, which would tip a comparison or a floor. So a whole
// power is multiplied out by squaring, in `high`, while `low` gathers the rounding errors.
__device__ __noinline__ double power(double a, double b) {
    if (b == 0.5 && a > 0) return sqrt(a);
    if (b != rint(b) || fabs(b) > 1023) return pow(a, b);
    double high = 1, low = 0;
    for (int bit = 512, times = fabs(b); bit; bit /= 2) {
        if (bit > times) continue;
        low = fma(high, high, -(high * high)) + 2 * high * low, high *= high;
        if (times & bit) low = fma(high, a, -(high * a)) + low * a, high *= a;
    }
    if (!(fabs(high) > 1e-280 && fabs(high) < 1e280)) return pow(a, b);
    return b < 0 ? fma(fma(-1 / high, high, 1) - low / high, 1 / high, 1 / high) : high + low;
}

INLINE double normal_cdf(double x) { return erfc(x / -1.4142135623730951) / 2; }
INLINE double normal_pdf(double x) { return exp(x * x / -2) / 2.5066282746310002; }

template <int N> struct Array { double values[N]; static constexpr int size = N; };
template <int N> INLINE double look_up(const Array<N>& array, double at) { return array.values[int(at)]; }
INLINE double look_up(const double* array, double at) { return array[Index(at)]; }
INLINE double item(const double* array, Index at) { return array[at]; }
INLINE Index place(const Index* places, int column, int row) {
    return places[2 * column] + places[2 * column + 1] * row;
}
"""

_ROOTS = """
INLINE double fitted(double rate, int fit) {{
    switch (fit) {{
{fits}
    }}
}}

__device__ __noinline__ double monthly(double rate) {{
    if (0 <= rate && rate <= {usual_highest}) return fitted(rate, {usual});
    if (0 <= rate && rate <= {widest_highest}) return fitted(rate, {widest});
    return 1 - pow(1 - minimum(rate, 1), 1.0 / 12);
}}

// This gives the position of the shortest fit that covers all rates between the bounds, or -1.
INLINE int fit_for(double low, double high) {{
    return low >= 0 && high <= {widest_highest} ? {fits_passed} : -1;
}}

INLINE double monthly_by(int fit, double rate) {{ return fit >= 0 ? fitted(rate, fit) : monthly(rate); }}
"""

_SUMS = f"""
// The exact sum of a thread's amounts in one period, as the two limbs of exact.py.
struct Sum {{
    Bits coarse = 0, fine = 0;

    // An amount that is NaN, or 2^47 or more in size, changes the sign or the exponent of COARSE, and fails.
    INLINE void add(double amount, bool& failed) {{
        const double COARSE = {COARSE!r}, FINE = {FINE!r}, rounded = amount + COARSE;
        coarse += bits(rounded) - bits(COARSE);
        fine += bits(amount - (rounded - (COARSE + FINE))) - bits(FINE);
        failed |= bits(rounded) >> 52 != bits(COARSE) >> 52;
    }}

    // The totals are by period, limb and column. Integers give the same sum in any order.
    INLINE void add_to(Bits* column, Index period, int columns) const {{
        if (coarse | fine) {{
            atomicAdd(column + 2 * period * columns, coarse);
            atomicAdd(column + (2 * period + 1) * columns, fine);
        }}
    }}
}};
"""


def _horner(terms: tuple[float, ...]) -> str:
    return f"fma({_horner(terms[1:])}, rate, {terms[0]!r})" if len(terms) > 1 else repr(terms[0])


def header() -> str:
    """Return the C++ with which every generated module starts."""
    in_c = {name: code.partition(".")[2] for name, code in LIBRARY_FUNCTIONS.items() if name != "power"}
    renamed = [f"#define {name} {function}\n" for name, function in in_c.items() if name != function]
    labels = [*(f"case {fit}" for fit in range(WIDEST)), "default"]
    fits = zip(labels, FITS.values(), strict=True)
    roots = _ROOTS.format(
        fits="\n".join(f"        {label}: return {_horner(terms)} * rate;" for label, terms in fits),
        fits_passed=" + ".join(f"(high > {highest})" for highest in HIGHEST[:WIDEST]),
        usual=USUAL,
        widest=WIDEST,
        usual_highest=HIGHEST[USUAL],
        widest_highest=HIGHEST[WIDEST],
    )
    return "".join([_OPERATIONS, *renamed, roots, _SUMS])
