/* The practical limit: the variable annuity by hand, its algebra simplified. Like Seriatim, it takes any
   premium and fee, an empty account and any lapse rate, sums exactly, and notices NaN and overflow. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 256, MONTHS = 120 };
static const double COARSE = 0x1.8p48, FINE = 0x1.8p4, USUAL_RATE = 0.2;

static inline uint64_t bits(double x) { uint64_t b; memcpy(&b, &x, 8); return b; }

static inline uint64_t add_exactly(uint64_t *restrict coarse, uint64_t *restrict fine, double amount) {
    double rounded = amount + COARSE;
    *coarse += bits(rounded);
    *fine += bits(amount - (rounded - (COARSE + FINE)));
    return bits(rounded) ^ bits(COARSE);
}

/* One block of scenarios. Gives 1 if an amount could not be summed exactly. */
int project(long policies, long lanes, const double *deposit, const double *face, const double *death_rate,
            const double *lapse_rate, const double *charge, const double *expense, const double *rule,
            const double *fit, const double (*restrict returns)[LANES], uint64_t (*restrict sums)[2][LANES]) {
    const double fee = rule[0], intercept = rule[1], slope = rule[2], floor_ = rule[3], cap = rule[4];
    double account[LANES], alive[LANES], mid[LANES], charged[LANES], annual[LANES], lapsing[LANES], k[10];
    uint64_t seen = 0;
    memcpy(k, fit, sizeof k);
    for (long p = 0; p < policies; p++) {
        const double guarantee = face[p];
        for (long s = 0; s < lanes; s++) account[s] = 0, alive[s] = 1;
        for (int t = 0; t < MONTHS; t++) {
            const double w = lapse_rate[t], q = death_rate[p * MONTHS + t], kept = charge[t], cost = expense[t];
            const double top = w * intercept, pull = w * slope * guarantee, least = w * floor_, most = w * cap;
            const double premium = t == 0 ? deposit[p] : 0;
            for (long s = 0; s < lanes; s++) {
                double invested = account[s] + premium;
                charged[s] = fma(invested, fee, -cost);
                invested *= 1 - fee;
                double interest = invested * returns[t][s];
                mid[s] = fma(interest, 0.5, invested);
                account[s] = invested + interest;
            }
            for (long s = 0; s < lanes; s++) {
                double dynamic = fmin(fmax(top - pull / mid[s], least), most);
                annual[s] = mid[s] > 0 ? dynamic : least;
            }
            for (long s = 0; s < lanes; s++) {
                double x = annual[s], square = x * x, value = fma(k[9], x, k[8]);
                for (int i = 6; i >= 0; i -= 2) value = fma(value, square, fma(k[i + 1], x, k[i]));
                lapsing[s] = x * value;
            }
            if (most > USUAL_RATE)
                for (long s = 0; s < lanes; s++)
                    if (annual[s] > USUAL_RATE) lapsing[s] = 1 - pow(1 - fmin(annual[s], 1), 1. / 12);
            for (long s = 0; s < lanes; s++) {
                double deaths = alive[s] * q, left = alive[s] - deaths, lapses = left * lapsing[s];
                double cash = alive[s] * charged[s];
                cash = fma(lapses * kept, mid[s], cash);
                cash = fma(deaths, fmin(mid[s] - guarantee, 0), cash);
                seen |= add_exactly(&sums[t][0][s], &sums[t][1][s], cash);
                alive[s] = left - lapses;
            }
        }
        for (long s = 0; s < lanes; s++)
            seen |= add_exactly(&sums[MONTHS][0][s], &sums[MONTHS][1][s], alive[s] * fmin(account[s] - guarantee, 0));
    }
    return seen >> 52 != 0;
}
