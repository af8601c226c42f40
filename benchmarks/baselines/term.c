/* The practical limit for BasicTerm_ME with exact sums. It knows that survival depends on the issue age
   alone, so it reads that from a table and has no recursion left: its months go in the vector lanes. */
#include <math.h>

#include "exact.h"

enum { MONTHS = 300 };

/* `alive` and `dying` are by issue age and policy month, per policy issued. Gives 1 if a sum is inexact. */
int project(long rows, const int *age, const int *term, const int *duration, const double *face,
            const double *count, const double *premium, const double (*restrict alive)[MONTHS],
            const double (*restrict dying)[MONTHS], const double *restrict expense,
            uint64_t *restrict coarse, uint64_t *restrict fine, int64_t *restrict entering) {
    uint64_t seen = 0;
    for (long p = 0; p < rows; p++) {
        const double *l = alive[age[p]], *d = dying[age[p]];
        const int since = duration[p], first = since > 0 ? since : 0, end = 12 * term[p];
        if (first >= end) continue;
        const double issued = count[p] / l[first], claim = -issued * face[p], paid = issued * premium[p];
        int m = first;
        entering[first - since]++, entering[end - since]--;
        for (; m < 12; m++) { /* the first year's commission is all of its premium */
            double cash = fma(d[m], claim, -issued * (l[m] * expense[m - since] + (m == 0) * 300));
            seen |= add_exactly(&coarse[m - since], &fine[m - since], cash);
        }
        for (; m < end; m++) {
            double cash = fma(d[m], claim, l[m] * (paid - issued * expense[m - since]));
            seen |= add_exactly(&coarse[m - since], &fine[m - since], cash);
        }
    }
    return seen >> 52 != 0;
}
