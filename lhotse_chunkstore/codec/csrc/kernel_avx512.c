/* x86-64 with AVX-512 and VBMI2: 16 lanes. Asking for VBMI2 also leaves out the older processors
 * that slow their clock for 512-bit work. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vbmi2,bmi,bmi2,fma")))
#define LANES 16
#define PS(name) _mm512_##name##_ps
#include "kernel_body.h"
#include "x86.h"

INLINE vint shift_left(vint x, vint count) { return (vint)_mm512_sllv_epi32((__m512i)x, (__m512i)count); }
INLINE vint shift_right(vint x, vint count) { return (vint)_mm512_srlv_epi32((__m512i)x, (__m512i)count); }
INLINE vint minimum(vint a, vint b) { return (vint)_mm512_min_epu32((__m512i)a, (__m512i)b); }
INLINE vint maximum(vint a, vint b) { return (vint)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vint signed_maximum(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vint bit_length(vint x) { return 32 - (vint)_mm512_lzcnt_epi32((__m512i)x); }
INLINE bool none(vint x, uint32_t bits) { return !_mm512_test_epi32_mask((__m512i)x, (__m512i)splat(bits)); }

INLINE vint funnel(vint low, vint high, vint count) {
    return (vint)_mm512_shrdv_epi32((__m512i)low, (__m512i)high, (__m512i)count);
}

INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    vint table = {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
    return (vint)_mm512_permutevar_ps((__m512)table, (__m512i)index);
}

INLINE __m512 load_eight_words(const uint8_t *bytes, const volatile uint32_t *at) {
    __m256i front = load_four_words(bytes, at[0], at[1], at[4], at[5]);
    __m256i back = load_four_words(bytes, at[8], at[9], at[12], at[13]);
    return (__m512)_mm512_inserti64x4(_mm512_castsi256_si512(front), back, 1);
}

INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high) {
    /* In halves: Intel cores cannot forward the top of a 512-bit store to these loads. */
    volatile union { __m256i half[2]; uint32_t each[LANES]; } at;
    at.half[0] = _mm512_castsi512_si256((__m512i)offsets);
    at.half[1] = _mm512_extracti64x4_epi64((__m512i)offsets, 1);
    __m512 even = load_eight_words(bytes, at.each), odd = load_eight_words(bytes, at.each + 2);
    *low = (vint)_mm512_shuffle_ps(even, odd, 0x88);
    *high = (vint)_mm512_shuffle_ps(even, odd, 0xDD);
}

INLINE void store_transposed(float *rows, size_t stride, const vfloat *four) {
    vfloat blocks[4];
    transpose(four, blocks);
    for (size_t k = 0; k < 4; k++) {
        _mm_storeu_ps(rows + k * stride, _mm512_castps512_ps128(blocks[k]));
        _mm_storeu_ps(rows + (k + 4) * stride, _mm512_extractf32x4_ps(blocks[k], 1));
        _mm_storeu_ps(rows + (k + 8) * stride, _mm512_extractf32x4_ps(blocks[k], 2));
        _mm_storeu_ps(rows + (k + 12) * stride, _mm512_extractf32x4_ps(blocks[k], 3));
    }
}

INLINE void load_transposed(const float *const *rows, size_t at, vfloat *four) {
    vfloat blocks[4];
    for (size_t k = 0; k < 4; k++) {
        __m256 low = _mm256_loadu2_m128(rows[k + 4] + at, rows[k] + at);
        __m256 high = _mm256_loadu2_m128(rows[k + 12] + at, rows[k + 8] + at);
        blocks[k] = _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
    }
    transpose(blocks, four);
}

static bool supported(void) {
    return lcs_avx2.supported() && __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512cd");
}

const lcs_kernel lcs_avx512 = KERNEL("avx512", LANES, decode_lanes, encode_lanes);
#endif
