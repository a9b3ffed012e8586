/* aarch64 with NEON and the CRC instructions: 4 lanes. lanes.h and shorts.h have the contracts of the vector
 * operations, and kernel_body.h those of the CRC operations. */
#include "kernel.h"

#ifdef __aarch64__
#include <arm_neon.h>
#ifdef __linux__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

/* The builtins, because older <arm_acle.h> hides the CRC unless the whole build enables it. */
#ifdef __clang__
#define TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#define TARGET __attribute__((target("+crc")))
#define CRC_WORD __builtin_aarch64_crc32cx
#define CRC_BYTE __builtin_aarch64_crc32cb
#endif
#define LANES 4
#define SHORT_LANES 8
#include "kernel_body.h"

INLINE uint32_t crc_word(uint32_t state, uint64_t word) { return CRC_WORD(state, word); }
INLINE uint32_t crc_byte(uint32_t state, uint8_t byte) { return CRC_BYTE(state, byte); }

INLINE vint shift_left(vint x, vint count) { return (vint)vshlq_u32((uint32x4_t)x, (int32x4_t)count); }
INLINE vint shift_right(vint x, vint count) { return shift_left(x, -count); }
INLINE vint funnel(vint low, vint high, vint count) {
    return shift_right(low, count) | shift_left(high, LANE_BITS - count);
}
INLINE vint minimum(vint a, vint b) { return (vint)vminq_u32((uint32x4_t)a, (uint32x4_t)b); }
INLINE vint maximum(vint a, vint b) { return (vint)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b); }
INLINE vint signed_maximum(vint a, vint b) { return (vint)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vint bit_length(vint x) { return LANE_BITS - (vint)vclzq_u32((uint32x4_t)x); }
INLINE bool none(vint x, uint32_t bits) { return !vmaxvq_u32((uint32x4_t)(x & bits)); }

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) {
    return (vfloat)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

/* NEON looks up bytes. Entry k of the table is bytes 4k to 4k + 3, so each byte of a lane gets 4k plus 0, 1, 2 or 3. */
INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    vint table = {a, b, c, d};
    vint byte_indices = (index & 3) * 0x04040404 + 0x03020100;
    return (vint)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)byte_indices);
}

INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high) {
    uint32x4_t first = (uint32x4_t)vcombine_u8(vld1_u8(bytes + offsets[0]), vld1_u8(bytes + offsets[1]));
    uint32x4_t second = (uint32x4_t)vcombine_u8(vld1_u8(bytes + offsets[2]), vld1_u8(bytes + offsets[3]));
    *low = (vint)vuzp1q_u32(first, second);
    *high = (vint)vuzp2q_u32(first, second);
}

/* Reads 4 vectors from `in`, and writes their transpose to the 4 of `out`. */
INLINE void transpose(const vfloat *in, vfloat *out) {
    float32x4x2_t even = vzipq_f32((float32x4_t)in[0], (float32x4_t)in[2]);
    float32x4x2_t odd = vzipq_f32((float32x4_t)in[1], (float32x4_t)in[3]);
    for (size_t k = 0; k < 2; k++) {
        out[2 * k] = (vfloat)vzip1q_f32(even.val[k], odd.val[k]);
        out[2 * k + 1] = (vfloat)vzip2q_f32(even.val[k], odd.val[k]);
    }
}

INLINE void store_transposed(float *out, size_t stride, const vfloat *four) {
    vfloat blocks[4];
    transpose(four, blocks);
    for (size_t k = 0; k < 4; k++) memcpy(out + k * stride, &blocks[k], sizeof(vfloat));
}

INLINE void load_transposed(const float *const *sources, size_t offset, vfloat *four) {
    vfloat blocks[4];
    for (size_t k = 0; k < 4; k++) memcpy(&blocks[k], sources[k] + offset, sizeof(vfloat));
    transpose(blocks, four);
}

INLINE vshort scale(vshort x, vshort factor) { return (vshort)vqrdmulhq_s16((int16x8_t)x, (int16x8_t)factor); }
INLINE vpairs multiply_pairs(vshort a, vshort b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return (vpairs)vmlal_high_s16(low, (int16x8_t)a, (int16x8_t)b);
}
INLINE vshort zip_low(vshort a, vshort b) { return (vshort)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b); }
INLINE vshort zip_high(vshort a, vshort b) { return (vshort)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b); }
INLINE vshort load_parts(const uint16_t *values, __attribute__((unused)) size_t gap) { return load_shorts(values); }
INLINE vshort load_bytes(const uint8_t *bytes) { return (vshort)vmovl_u8(vld1_u8(bytes)); }
INLINE void store_bytes(uint8_t *bytes, vshort a, vshort b) {
    vst1q_u8(bytes, vuzp1q_u8((uint8x16_t)a, (uint8x16_t)b));
}

/* lcs_kernel.supported. */
static bool supported(void) {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_CRC32;
#elif defined(__APPLE__)
    return true;
#else
    return false;
#endif
}

const lcs_kernel lcs_neon = KERNEL("neon", LANES, decode_lanes, encode_lanes);
#endif
