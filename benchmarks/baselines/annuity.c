/* The practical limit: the variable annuity by hand, its algebra simplified. Like Seriatim, it takes any
   premium and fee, an empty account and any lapse rate, uses the shortest polynomial for the twelfth root,
   sums cash flows and year-end accounts exactly, and notices NaN and overflow. */
#include <math.h>

#include "exact.h"

enum { LANES = 256, MONTHS = 120, FITS = 5 };
#define EACH_LANE for (long s = 0; s < lanes; s++)

static inline void fitted(long lanes, int terms, const double *restrict fit, double *restrict rates) {
    EACH_LANE {
        double x = rates[s], square = x * x, value = fma(fit[terms - 1], x, fit[terms - 2]);
        _Pragma("GCC unroll 9") for (int i = terms - 4; i >= 0; i -= 2)
            value = fma(value, square, fma(fit[i + 1], x, fit[i]));
        rates[s] = x * value;
    }
}

/* One block of scenarios. Gives 1 if an amount could not be summed exactly. */
int project(long policies, long lanes, const double *deposit, const double *face, const double *death_rate,
            const double *lapse_rate, const double *charge, const double *expense, const double *rule,
            const double *fits, const double (*restrict returns)[LANES], uint64_t (*restrict sums)[2][LANES]) {
    const double fee = rule[0], intercept = rule[1], slope = rule[2], floor_ = rule[3], cap = rule[4];
    double account[LANES], alive[LANES], mid[LANES], charged[LANES], lapsing[LANES];
    uint64_t seen = 0;
    lanes = (lanes + 7) & -8;
    for (long p = 0; p < policies; p++) {
        const double guarantee = face[p];
        EACH_LANE account[s] = 0, alive[s] = 1;
        for (int t = 0; t < MONTHS; t++) {
            const double w = lapse_rate[t], q = death_rate[p * MONTHS + t], kept = charge[t], cost = expense[t];
            const double top = w * intercept, pull = w * slope * guarantee, least = w * floor_, most = w * cap;
            if (t % 12 == 0) {
                uint64_t (*year)[LANES] = sums[MONTHS + 1 + t / 12];
                EACH_LANE seen |= add_exactly(&year[0][s], &year[1][s], alive[s] * account[s]);
            }
            if (t == 0) EACH_LANE account[s] += deposit[p];
            EACH_LANE {
                charged[s] = fma(account[s], fee, -cost);
                double invested = account[s] * (1 - fee), interest = invested * returns[t][s];
                mid[s] = fma(interest, 0.5, invested);
                account[s] = invested + interest;
            }
            EACH_LANE {
                double dynamic = fmin(fmax(top - pull / mid[s], least), most);
                lapsing[s] = mid[s] > 0 ? dynamic : least;
            }
            if (most <= 0.03) fitted(lanes, 6, fits, lapsing);
            else if (most <= 0.1) fitted(lanes, 8, fits + 6, lapsing);
            else if (most <= 0.2) fitted(lanes, 10, fits + 14, lapsing);
            else if (most <= 0.4) fitted(lanes, 14, fits + 24, lapsing);
            else EACH_LANE lapsing[s] = 1 - pow(1 - fmin(lapsing[s], 1), 1. / 12);
            EACH_LANE {
                double deaths = alive[s] * q, left = alive[s] - deaths, lapses = left * lapsing[s];
                double cash = alive[s] * charged[s];
                cash = fma(lapses * kept, mid[s], cash);
                cash = fma(deaths, fmin(mid[s] - guarantee, 0), cash);
                seen |= add_exactly(&sums[t][0][s], &sums[t][1][s], cash);
                alive[s] = left - lapses;
            }
        }
        EACH_LANE
            seen |= add_exactly(&sums[MONTHS][0][s], &sums[MONTHS][1][s], alive[s] * fmin(account[s] - guarantee, 0));
    }
    return seen >> 52 != 0;
}
