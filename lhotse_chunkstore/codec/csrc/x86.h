/* What the AVX2 and AVX-512 kernels have in common. PS(name) is the float intrinsic of their width. */

INLINE uint32_t crc_word(uint32_t state, uint64_t word) { return (uint32_t)_mm_crc32_u64(state, word); }
INLINE uint32_t crc_byte(uint32_t state, uint8_t byte) { return _mm_crc32_u8(state, byte); }

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return PS(fmadd)(a, b, c); }

/* Transposes the 4 x 4 block in each 128 bits. */
INLINE void transpose(const vfloat *in, vfloat *out) {
    vfloat low01 = PS(shuffle)(in[0], in[1], 0x44), high01 = PS(shuffle)(in[0], in[1], 0xEE);
    vfloat low23 = PS(shuffle)(in[2], in[3], 0x44), high23 = PS(shuffle)(in[2], in[3], 0xEE);
    out[0] = PS(shuffle)(low01, low23, 0x88), out[1] = PS(shuffle)(low01, low23, 0xDD);
    out[2] = PS(shuffle)(high01, high23, 0x88), out[3] = PS(shuffle)(high01, high23, 0xDD);
}

/* The words at four offsets. Gather instructions are slower than this on AMD processors, and on
 * Intel ones with the Downfall microcode. */
INLINE __m256i load_four_words(const uint8_t *bytes, size_t a, size_t b, size_t c, size_t d) {
#define WORD(at) _mm256_set1_epi64x((long long)load_u64(bytes + at))
    return _mm256_blend_epi32(_mm256_blend_epi32(WORD(a), WORD(b), 0x0C), _mm256_blend_epi32(WORD(c), WORD(d), 0xC0), 0xF0);
#undef WORD
}
