/* What the AVX2 and AVX-512 kernels have in common. FLOAT_OP(name) is the float intrinsic of their vector size. */

/* Selectors for a shuffle of two vectors. In each block of 128 bits, it takes these two of the four lanes from the
 * first vector, and then the same two from the second. _MM_SHUFFLE lists them last first. */
#define LOW_PAIRS _MM_SHUFFLE(1, 0, 1, 0)
#define HIGH_PAIRS _MM_SHUFFLE(3, 2, 3, 2)
#define EVEN_LANES _MM_SHUFFLE(2, 0, 2, 0)
#define ODD_LANES _MM_SHUFFLE(3, 1, 3, 1)

/* The blend mask for word k of four in a 256-bit vector. It has a bit for each lane, and a word fills two. */
#define WORD_MASK(k) (3 << (2 * (k)))

/* kernel_body.h has the contracts of these two. */
INLINE uint32_t crc_word(uint32_t state, uint64_t word) { return (uint32_t)_mm_crc32_u64(state, word); }
INLINE uint32_t crc_byte(uint32_t state, uint8_t byte) { return _mm_crc32_u8(state, byte); }

/* lanes.h has the contract. */
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return FLOAT_OP(fmadd)(a, b, c); }

/* Reads 4 vectors from `in`, and writes 4 to `out`, transposing the 4 x 4 values in each block of 128 bits. */
INLINE void transpose(const vfloat *in, vfloat *out) {
    vfloat low01 = FLOAT_OP(shuffle)(in[0], in[1], LOW_PAIRS);
    vfloat high01 = FLOAT_OP(shuffle)(in[0], in[1], HIGH_PAIRS);
    vfloat low23 = FLOAT_OP(shuffle)(in[2], in[3], LOW_PAIRS);
    vfloat high23 = FLOAT_OP(shuffle)(in[2], in[3], HIGH_PAIRS);
    out[0] = FLOAT_OP(shuffle)(low01, low23, EVEN_LANES);
    out[1] = FLOAT_OP(shuffle)(low01, low23, ODD_LANES);
    out[2] = FLOAT_OP(shuffle)(high01, high23, EVEN_LANES);
    out[3] = FLOAT_OP(shuffle)(high01, high23, ODD_LANES);
}

/* Reads exactly WORD_SIZE bytes, and returns four copies of them. */
INLINE __m256i broadcast_word(const uint8_t *bytes) { return _mm256_set1_epi64x((long long)load_word(bytes)); }

/* Reads exactly WORD_SIZE bytes at each of four offsets from `bytes`, and returns them in that order. Gather
 * instructions are slower than this on AMD processors, and on Intel ones with the Downfall microcode. */
INLINE __m256i load_four_words(const uint8_t *bytes, size_t a, size_t b, size_t c, size_t d) {
    __m256i back = _mm256_blend_epi32(broadcast_word(bytes + c), broadcast_word(bytes + d), WORD_MASK(3));
    __m256i front = _mm256_blend_epi32(broadcast_word(bytes + a), broadcast_word(bytes + b), WORD_MASK(1));
    return _mm256_blend_epi32(front, back, WORD_MASK(2) | WORD_MASK(3));
}
