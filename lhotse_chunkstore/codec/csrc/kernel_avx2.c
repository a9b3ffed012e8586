/* x86-64 with AVX2: 8 lanes. lanes.h and shorts.h have the contracts of the vector operations. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,bmi2,fma")))
#define LANES 8
#define SHORT_LANES 16
#define FLOAT_OP(name) _mm256_##name##_ps
#include "kernel_body.h"
#include "x86.h"

INLINE vint shift_left(vint x, vint count) { return (vint)_mm256_sllv_epi32((__m256i)x, (__m256i)count); }
INLINE vint shift_right(vint x, vint count) { return (vint)_mm256_srlv_epi32((__m256i)x, (__m256i)count); }
INLINE vint funnel(vint low, vint high, vint count) {
    return shift_right(low, count) | shift_left(high, LANE_BITS - count);
}
INLINE vint minimum(vint a, vint b) { return (vint)_mm256_min_epu32((__m256i)a, (__m256i)b); }
INLINE vint maximum(vint a, vint b) { return (vint)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vint signed_maximum(vint a, vint b) { return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE bool none(vint x, uint32_t bits) { return _mm256_testz_si256((__m256i)x, (__m256i)splat(bits)); }

/* AVX2 cannot count leading zeros in a vector, but the exponent of x as a float is its bit length less one. The float 0
 * has an exponent field of 0, which the maximum turns into a length of 0. */
INLINE vint bit_length(vint x) {
    vint exponent_field = (vint)to_float(x) >> FLOAT_FRACTION_BITS;
    return signed_maximum(exponent_field - (FLOAT_EXPONENT_BIAS - 1), splat(0));
}

/* The permutation stays within each block of 128 bits, so each has a copy of the table. */
INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return (vint)_mm256_permutevar_ps((__m256)(vint){a, b, c, d, a, b, c, d}, (__m256i)index);
}

/* The offsets leave the vector in pairs. On Zen 3 that is quicker than a trip through memory. The final shuffles
 * take two words from each argument in each block of 128 bits, hence the order of the loads. */
INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high) {
    __m128i front = _mm256_castsi256_si128((__m256i)offsets);
    __m128i back = _mm256_extracti128_si256((__m256i)offsets, 1);
    uint64_t lanes01 = _mm_cvtsi128_si64(front);
    uint64_t lanes23 = _mm_extract_epi64(front, 1);
    uint64_t lanes45 = _mm_cvtsi128_si64(back);
    uint64_t lanes67 = _mm_extract_epi64(back, 1);
    __m256 first_pairs = (__m256)load_four_words(bytes, (uint32_t)lanes01, lanes01 >> LANE_BITS, (uint32_t)lanes45,
                                                 lanes45 >> LANE_BITS);
    __m256 second_pairs = (__m256)load_four_words(bytes, (uint32_t)lanes23, lanes23 >> LANE_BITS, (uint32_t)lanes67,
                                                  lanes67 >> LANE_BITS);
    *low = (vint)_mm256_shuffle_ps(first_pairs, second_pairs, EVEN_LANES);
    *high = (vint)_mm256_shuffle_ps(first_pairs, second_pairs, ODD_LANES);
}

/* After the transpose, block j of blocks[k] holds the four values of lane k + 4 * j. */
INLINE void store_transposed(float *out, size_t stride, const vfloat *four) {
    vfloat blocks[4];
    transpose(four, blocks);
    for (size_t k = 0; k < 4; k++) _mm256_storeu2_m128(out + (k + 4) * stride, out + k * stride, blocks[k]);
}

INLINE void load_transposed(const float *const *sources, size_t offset, vfloat *four) {
    vfloat blocks[4];
    for (size_t k = 0; k < 4; k++) blocks[k] = _mm256_loadu2_m128(sources[k + 4] + offset, sources[k] + offset);
    transpose(blocks, four);
}

INLINE vshort scale(vshort x, vshort factor) { return (vshort)_mm256_mulhrs_epi16((__m256i)x, (__m256i)factor); }
INLINE vpairs multiply_pairs(vshort a, vshort b) { return (vpairs)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE vshort zip_low(vshort a, vshort b) { return (vshort)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b); }
INLINE vshort zip_high(vshort a, vshort b) { return (vshort)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b); }

INLINE vshort load_parts(const uint16_t *values, size_t gap) {
    return (vshort)_mm256_loadu2_m128i((const void *)(values + gap), (const void *)values);
}

INLINE vshort load_bytes(const uint8_t *bytes) {
    return (vshort)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)bytes));
}

/* Packing stays within each block of 128 bits, so the middle two words come out swapped. */
INLINE void store_bytes(uint8_t *bytes, vshort a, vshort b) {
    __m256i packed = _mm256_packus_epi16((__m256i)a, (__m256i)b);
    store_shorts(bytes, (vshort)_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
}

/* lcs_kernel.supported. */
static bool supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma");
}

const lcs_kernel lcs_avx2 = KERNEL("avx2", LANES, decode_lanes, encode_lanes);
#endif
