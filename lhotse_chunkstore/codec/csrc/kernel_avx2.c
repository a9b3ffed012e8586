/* x86-64 with AVX2: 8 lanes. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,bmi2,fma")))
#define LANES 8
#define PS(name) _mm256_##name##_ps
#include "kernel_body.h"
#include "x86.h"

INLINE vint shift_left(vint x, vint count) { return (vint)_mm256_sllv_epi32((__m256i)x, (__m256i)count); }
INLINE vint shift_right(vint x, vint count) { return (vint)_mm256_srlv_epi32((__m256i)x, (__m256i)count); }
INLINE vint funnel(vint low, vint high, vint count) { return shift_right(low, count) | shift_left(high, 32 - count); }
INLINE vint minimum(vint a, vint b) { return (vint)_mm256_min_epu32((__m256i)a, (__m256i)b); }
INLINE vint maximum(vint a, vint b) { return (vint)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vint signed_maximum(vint a, vint b) { return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vint bit_length(vint x) { return signed_maximum(((vint)to_float(x) >> 23) - 126, splat(0)); }
INLINE bool none(vint x, uint32_t bits) { return _mm256_testz_si256((__m256i)x, (__m256i)splat(bits)); }

INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return (vint)_mm256_permutevar_ps((__m256)(vint){a, b, c, d, a, b, c, d}, (__m256i)index);
}

/* The offsets leave the vector in pairs. On Zen 3 that is quicker than a trip through memory. */
INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high) {
    __m128i front = _mm256_castsi256_si128((__m256i)offsets), back = _mm256_extracti128_si256((__m256i)offsets, 1);
    uint64_t a = _mm_cvtsi128_si64(front), b = _mm_extract_epi64(front, 1);
    uint64_t c = _mm_cvtsi128_si64(back), d = _mm_extract_epi64(back, 1);
    __m256 even = (__m256)load_four_words(bytes, (uint32_t)a, a >> 32, (uint32_t)c, c >> 32);
    __m256 odd = (__m256)load_four_words(bytes, (uint32_t)b, b >> 32, (uint32_t)d, d >> 32);
    *low = (vint)_mm256_shuffle_ps(even, odd, 0x88);
    *high = (vint)_mm256_shuffle_ps(even, odd, 0xDD);
}

INLINE void store_transposed(float *rows, size_t stride, const vfloat *four) {
    vfloat blocks[4];
    transpose(four, blocks);
    for (size_t k = 0; k < 4; k++) _mm256_storeu2_m128(rows + (k + 4) * stride, rows + k * stride, blocks[k]);
}

INLINE void load_transposed(const float *const *rows, size_t at, vfloat *four) {
    vfloat blocks[4];
    for (size_t k = 0; k < 4; k++) blocks[k] = _mm256_loadu2_m128(rows[k + 4] + at, rows[k] + at);
    transpose(blocks, four);
}

static bool supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma");
}

const lcs_kernel lcs_avx2 = KERNEL("avx2", LANES, decode_lanes, encode_lanes);
#endif
