/* Seriatim's exact sums. The result has bits above the mantissa if the amount was NaN or too large. */
#include <stdint.h>
#include <string.h>

static const double COARSE = 0x1.8p48, FINE = 0x1.8p4;

static inline uint64_t bits(double x) { uint64_t b; memcpy(&b, &x, 8); return b; }

static inline uint64_t add_exactly(uint64_t *restrict coarse, uint64_t *restrict fine, double amount) {
    double rounded = amount + COARSE;
    *coarse += bits(rounded);
    *fine += bits(amount - (rounded - (COARSE + FINE)));
    return bits(rounded) ^ bits(COARSE);
}
