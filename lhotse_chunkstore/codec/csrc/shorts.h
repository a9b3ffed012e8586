/* Vectors of SHORT_LANES 16-bit values, in which the Rice codec works. Arithmetic and logic are the compiler's vector
 * operators, and wrap around. A vector is one or two *parts* of 128 bits.
 *
 * A kernel defines the operations declared here with its processor's instructions, under the contracts stated here.
 * No pointer needs more alignment than its type has. */

typedef uint16_t vshort __attribute__((vector_size(sizeof(uint16_t) * SHORT_LANES)));
typedef int16_t vshort_signed __attribute__((vector_size(sizeof(int16_t) * SHORT_LANES)));
/* As wide as a vshort, so it has half as many lanes. */
typedef int32_t vpairs __attribute__((vector_size(sizeof(int16_t) * SHORT_LANES)));

#define SHORT_BITS 16
#define PART_LANES 8

/* (x * factor + 2^14) >> 15, as signed. No lane of `factor` is -2^15, on which x86 and ARM disagree. */
INLINE vshort scale(vshort x, vshort factor);
/* The signed products of a and b, added in twos. Which lanes go together is the kernel's choice. */
INLINE vpairs multiply_pairs(vshort a, vshort b);
/* In each part: a0 b0 a1 b1 a2 b2 a3 b3, and a4 b4 a5 b5 a6 b6 a7 b7. */
INLINE vshort zip_low(vshort a, vshort b);
INLINE vshort zip_high(vshort a, vshort b);
/* Reads exactly PART_LANES values for each part: the first part at `values`, and a second `gap` values later. */
INLINE vshort load_parts(const uint16_t *values, size_t gap);
/* Reads exactly SHORT_LANES bytes, one for each lane. */
INLINE vshort load_bytes(const uint8_t *bytes);
/* Writes exactly 2 * SHORT_LANES bytes, one from each lane of a and then of b. No lane is over 255. */
INLINE void store_bytes(uint8_t *bytes, vshort a, vshort b);

/* x in every lane. */
INLINE vshort splat_short(uint16_t x) { return (vshort){0} + x; }

/* Reads exactly one vector, at any address. */
INLINE vshort load_shorts(const void *from) {
    vshort x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* Writes exactly one vector, at any address. */
INLINE void store_shorts(void *to, vshort x) { memcpy(to, &x, sizeof x); }

/* Reads PART_LANES values from each of SHORT_LANES lines, which start `stride` values apart. Writes PART_LANES vectors:
 * out[i][line] = values[line * stride + i].
 *
 * Zipping vector i with vector i + 4 rotates the six bits that number a value within the parts of eight vectors. Three
 * such rounds swap the three bits of the vector with the three of the lane. */
INLINE void load_across(const uint16_t *values, size_t stride, vshort *out) {
#pragma GCC unroll 8
    for (size_t i = 0; i < PART_LANES; i++) out[i] = load_parts(values + i * stride, PART_LANES * stride);
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
        vshort zipped[PART_LANES];
#pragma GCC unroll 4
        for (size_t i = 0; i < PART_LANES / 2; i++) {
            zipped[2 * i] = zip_low(out[i], out[i + PART_LANES / 2]);
            zipped[2 * i + 1] = zip_high(out[i], out[i + PART_LANES / 2]);
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < PART_LANES; i++) out[i] = zipped[i];
    }
}
