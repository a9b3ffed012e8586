/* Turns log energies into powers and back, for mixing. Compiled into every kernel. A block whose values are all
 * ordinary goes through polynomials in vectors. Any other goes through libm, so infinities and NaN behave as usual. */
#include <math.h>

#ifdef LANES
#define MIX_LANES LANES
#else
#define MIX_LANES 4 /* 128 bits, which every 64-bit processor has */
#endif

/* Aligned as a float, so these can point into any array. */
typedef float vmix __attribute__((vector_size(sizeof(float) * MIX_LANES), aligned(sizeof(float))));
typedef int32_t vmix_bits __attribute__((vector_size(sizeof(float) * MIX_LANES)));

/* The values of a block: few enough to stay in the nearest cache, and to be summed in float32. */
#define MIX_BLOCK 512
_Static_assert(MIX_BLOCK % MIX_LANES == 0, "a block is whole vectors");

/* Up to this magnitude, a power and the sum of a block of powers are normal floats: 80 + log(512) < log(FLT_MAX). */
#define MAX_ORDINARY_LOG 80.0f

#define LOG2_E 1.44269504f
/* log(2) is the sum of these. The first has 9 bits, so its product with an exponent is exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f
#define SQRT_HALF_BITS 0x3F3504F3
#define SMALLEST_NORMAL_BITS (1u << FLOAT_FRACTION_BITS)
#define INFINITY_BITS (0xFFu << FLOAT_FRACTION_BITS)

INLINE vmix mix_splat(float x) { return (vmix){0} + x; }

/* a * b + c, in one instruction if the kernel has it. */
INLINE vmix mix_step(vmix a, vmix b, vmix c) {
#ifdef LANES
    return (vmix)multiply_add((vfloat)a, (vfloat)b, (vfloat)c);
#else
    return a * b + c;
#endif
}

/* `yes` in the lanes where the comparison that gave the mask holds, and `no` in the others. */
INLINE vmix mix_choose(vmix_bits mask, vmix yes, vmix no) {
    return (vmix)((mask & (vmix_bits)yes) | (~mask & (vmix_bits)no));
}

/* For x up to MAX_ORDINARY_LOG in magnitude. It is 2^n * exp(r), where |r| <= log(2) / 2. Taylor's series of exp(r) up
 * to the sixth power is off by under 2e-7 of its value. */
INLINE vmix exp_ordinary(vmix x) {
    vmix rounded = mix_step(x, mix_splat(LOG2_E), mix_splat(ROUNDING_TICKS)); /* its low bits are n */
    vmix n = rounded - ROUNDING_TICKS;
    vmix r = mix_step(n, mix_splat(-LN2_LOW), mix_step(n, mix_splat(-LN2_HIGH), x));
    vmix sum = mix_step(mix_splat(1.0f / 720), r, mix_splat(1.0f / 120));
    sum = mix_step(sum, r, mix_splat(1.0f / 24));
    sum = mix_step(sum, r, mix_splat(1.0f / 6));
    sum = mix_step(sum, r, mix_splat(1.0f / 2));
    sum = mix_step(sum, r, mix_splat(1));
    sum = mix_step(sum, r, mix_splat(1));
    vmix_bits exponent = (vmix_bits)rounded - (vmix_bits)mix_splat(ROUNDING_TICKS);
    return (vmix)((vmix_bits)sum + exponent * (1 << FLOAT_FRACTION_BITS));
}

/* a * b + c. Unless it `may_fuse`, every kernel gives the same bits. */
INLINE vmix log_step(vmix a, vmix b, vmix c, bool may_fuse) { return may_fuse ? mix_step(a, b, c) : a * b + c; }

/* For a positive normal x. It is 2^n * m, where sqrt(1/2) <= m < sqrt(2). With s = (m - 1) / (m + 1), which is under
 * 0.172 in magnitude, log(m) = 2 * (s + s^3 / 3 + s^5 / 5 + s^7 / 7) to within 3e-8. */
INLINE vmix log_ordinary(vmix x, bool may_fuse) {
    vmix_bits exponent = ((vmix_bits)x - SQRT_HALF_BITS) >> FLOAT_FRACTION_BITS;
    vmix m = (vmix)((vmix_bits)x - exponent * (1 << FLOAT_FRACTION_BITS));
    vmix s = (m - 1) / (m + 1);
    vmix square = s * s;
    vmix sum = log_step(mix_splat(2.0f / 7), square, mix_splat(2.0f / 5), may_fuse);
    sum = log_step(sum, square, mix_splat(2.0f / 3), may_fuse);
    sum = log_step(sum, square, mix_splat(2), may_fuse);
    vmix n = __builtin_convertvector(exponent, vmix);
    return log_step(n, mix_splat(LN2_HIGH), log_step(n, mix_splat(LN2_LOW), sum * s, may_fuse), may_fuse);
}

/* lcs_kernel.exponentiate; kernel.h has the contract. */
FUNCTION double exponentiate(float *values, size_t count) {
    double total = 0;
    for (size_t first = 0; first < count; first += MIX_BLOCK) {
        float *block = values + first;
        size_t length = MIN(MIX_BLOCK, count - first), i = 0;
        if (largest_magnitude(0, block, length) <= MAX_ORDINARY_LOG) {
            vmix sums = {0};
            for (; i + MIX_LANES <= length; i += MIX_LANES) {
                sums += *(vmix *)(block + i) = exp_ordinary(*(vmix *)(block + i));
            }
            float sum = 0;
            for (size_t lane = 0; lane < MIX_LANES; lane++) sum += sums[lane];
            total += sum;
        }
        for (; i < length; i++) total += block[i] = expf(block[i]);
    }
    return total;
}

/* `sums` holds the `length` sums of a mix from position `first` on. Adds to those that the term covers. */
INLINE void add_term(float *restrict sums, size_t first, size_t length, const mix_term *term) {
    size_t from = MAX(first, term->offset), to = MIN(first + length, term->offset + term->count);
    float gain = term->gain;
    for (size_t i = from; i < to; i++) sums[i - first] += gain * term->powers[i - term->offset];
}

/* Whether all `length` values are positive and normal. Other bits are out of the range, or wrap around. */
INLINE bool are_ordinary_powers(const float *values, size_t length) {
    uint32_t largest = 0;
    for (size_t i = 0; i < length; i++) largest = MAX(largest, bits_of(values[i]) - SMALLEST_NORMAL_BITS);
    return largest < INFINITY_BITS - SMALLEST_NORMAL_BITS;
}

/* lcs_kernel.log_of_sum; kernel.h has the contract. */
FUNCTION void log_of_sum(const mix_term *terms, size_t term_count, float least, float *out, size_t count) {
    for (size_t first = 0; first < count; first += MIX_BLOCK) {
        _Alignas(CACHE_LINE) float sums[MIX_BLOCK] = {0};
        size_t length = MIN(MIX_BLOCK, count - first), i = 0;
        for (size_t k = 0; k < term_count; k++) {
            add_term(sums, first, length, &terms[k]);
            if (k != 1) continue;
            for (size_t j = 0; j < MIX_BLOCK; j++) sums[j] = sums[j] < least ? least : sums[j];
        }
        if (are_ordinary_powers(sums, length)) {
            for (; i + MIX_LANES <= length; i += MIX_LANES) {
                *(vmix *)(out + first + i) = log_ordinary(*(vmix *)(sums + i), true);
            }
        }
        for (; i < length; i++) out[first + i] = logf(sums[i]);
    }
}
