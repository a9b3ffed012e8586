/* x86-64 with AVX-512 and VBMI2: 16 lanes. Asking for VBMI2 also leaves out the older processors
 * that slow their clock for 512-bit work. lanes.h has the contracts of the vector operations. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vbmi2,bmi,bmi2,fma")))
#define LANES 16
#define FLOAT_OP(name) _mm512_##name##_ps
#include "kernel_body.h"
#include "x86.h"

INLINE vint shift_left(vint x, vint count) { return (vint)_mm512_sllv_epi32((__m512i)x, (__m512i)count); }
INLINE vint shift_right(vint x, vint count) { return (vint)_mm512_srlv_epi32((__m512i)x, (__m512i)count); }
INLINE vint minimum(vint a, vint b) { return (vint)_mm512_min_epu32((__m512i)a, (__m512i)b); }
INLINE vint maximum(vint a, vint b) { return (vint)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vint signed_maximum(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vint bit_length(vint x) { return LANE_BITS - (vint)_mm512_lzcnt_epi32((__m512i)x); }
INLINE bool none(vint x, uint32_t bits) { return !_mm512_test_epi32_mask((__m512i)x, (__m512i)splat(bits)); }

INLINE vint funnel(vint low, vint high, vint count) {
    return (vint)_mm512_shrdv_epi32((__m512i)low, (__m512i)high, (__m512i)count);
}

/* The permutation stays within each block of 128 bits, so each has a copy of the table. */
INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    vint table = {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
    return (vint)_mm512_permutevar_ps((__m512)table, (__m512i)index);
}

/* Reads exactly WORD_SIZE bytes at the first two of every four `offsets`, which has at least 14 elements. So each block
 * of 128 bits gets the words of two of its own lanes. */
INLINE __m512 load_eight_words(const uint8_t *bytes, const volatile uint32_t *offsets) {
    __m256i front = load_four_words(bytes, offsets[0], offsets[1], offsets[4], offsets[5]);
    __m256i back = load_four_words(bytes, offsets[8], offsets[9], offsets[12], offsets[13]);
    return (__m512)_mm512_inserti64x4(_mm512_castsi256_si512(front), back, 1);
}

INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high) {
    /* Stored in halves: Intel cores cannot forward the top of a 512-bit store to the loads that follow. */
    volatile union {
        __m256i half[2];
        uint32_t each[LANES];
    } stored;
    stored.half[0] = _mm512_castsi512_si256((__m512i)offsets);
    stored.half[1] = _mm512_extracti64x4_epi64((__m512i)offsets, 1);
    __m512 first_pairs = load_eight_words(bytes, stored.each);
    __m512 second_pairs = load_eight_words(bytes, stored.each + 2);
    *low = (vint)_mm512_shuffle_ps(first_pairs, second_pairs, EVEN_LANES);
    *high = (vint)_mm512_shuffle_ps(first_pairs, second_pairs, ODD_LANES);
}

/* After the transpose, block j of blocks[k] holds the four values of lane k + 4 * j. */
INLINE void store_transposed(float *out, size_t stride, const vfloat *four) {
    vfloat blocks[4];
    transpose(four, blocks);
    for (size_t k = 0; k < 4; k++) {
        _mm_storeu_ps(out + k * stride, _mm512_castps512_ps128(blocks[k]));
        _mm_storeu_ps(out + (k + 4) * stride, _mm512_extractf32x4_ps(blocks[k], 1));
        _mm_storeu_ps(out + (k + 8) * stride, _mm512_extractf32x4_ps(blocks[k], 2));
        _mm_storeu_ps(out + (k + 12) * stride, _mm512_extractf32x4_ps(blocks[k], 3));
    }
}

INLINE void load_transposed(const float *const *sources, size_t offset, vfloat *four) {
    vfloat blocks[4];
    for (size_t k = 0; k < 4; k++) {
        __m256 low = _mm256_loadu2_m128(sources[k + 4] + offset, sources[k] + offset);
        __m256 high = _mm256_loadu2_m128(sources[k + 12] + offset, sources[k + 8] + offset);
        blocks[k] = _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
    }
    transpose(blocks, four);
}

/* kernel.h has the contracts. A block of Rice has 16 rows, which 256 bits hold. */
static lcs_status rice_decode(const rice_job *job) { return lcs_avx2.rice_decode(job); }
static lcs_status rice_encode(encode_job *job) { return lcs_avx2.rice_encode(job); }
/* With 16 frames in a group, the usual FFT would fill the nearest cache. */
static lcs_status fbank(const fbank_job *job) { return lcs_avx2.fbank(job); }

/* lcs_kernel.supported. */
static bool supported(void) {
    return lcs_avx2.supported() && __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512cd");
}

const lcs_kernel lcs_avx512 = KERNEL("avx512", LANES, decode_lanes, encode_lanes);
#endif
