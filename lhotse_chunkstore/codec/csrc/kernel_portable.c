/* C for any processor. The compiler maps the operations of shorts.h to the vectors that it may assume, if any. */
#include "kernel.h"

#define TARGET
#define SHORT_LANES 8
#include "kernel_body.h"

/* Castagnoli's polynomial, 0x1EDC6F41, with its bits reversed, as CRC32C takes the low bit of a byte first. */
#define CRC32C_POLYNOMIAL 0x82F63B78

/* crc_table[k][b] is the state that 0 reaches over byte b followed by k zero bytes. */
static uint32_t crc_table[WORD_SIZE][256];

/* Writes all of crc_table, once, when the library is loaded. */
__attribute__((constructor)) static void fill_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int k = 0; k < WORD_SIZE; k++) {
            for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? CRC32C_POLYNOMIAL : 0);
            crc_table[k][byte] = state;
        }
    }
}

/* kernel_body.h has the contract. */
INLINE uint32_t crc_byte(uint32_t state, uint8_t byte) { return (state >> 8) ^ crc_table[0][(state ^ byte) & 0xFF]; }

/* kernel_body.h has the contract. A CRC is linear, so each byte's effect is looked up alone, by how many follow it. */
INLINE uint32_t crc_word(uint32_t state, uint64_t word) {
    uint32_t next = 0;
    word ^= state;
    for (int k = 0; k < WORD_SIZE; k++) {
        uint64_t byte = (word >> (8 * k)) & 0xFF;
        next ^= crc_table[WORD_SIZE - 1 - k][byte];
    }
    return next;
}

typedef int32_t vwide __attribute__((vector_size(sizeof(int32_t) * SHORT_LANES)));
typedef uint8_t vbyte __attribute__((vector_size(SHORT_LANES)));
/* The signed products of two vshort. A macro, because a function may not return so wide a vector on every ABI. */
#define PRODUCTS(a, b) \
    (__builtin_convertvector((vshort_signed)a, vwide) * __builtin_convertvector((vshort_signed)b, vwide))

INLINE vshort scale(vshort x, vshort factor) {
    return __builtin_convertvector((PRODUCTS(x, factor) + (1 << 14)) >> 15, vshort);
}
INLINE vpairs multiply_pairs(vshort a, vshort b) {
    vwide each = PRODUCTS(a, b);
    return (vpairs){each[0], each[1], each[2], each[3]} + (vpairs){each[4], each[5], each[6], each[7]};
}
INLINE vshort zip_low(vshort a, vshort b) { return (vshort){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}; }
INLINE vshort zip_high(vshort a, vshort b) { return (vshort){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}; }
INLINE vshort load_parts(const uint16_t *values, __attribute__((unused)) size_t gap) { return load_shorts(values); }

INLINE vshort load_bytes(const uint8_t *bytes) {
    vbyte x;
    memcpy(&x, bytes, sizeof x);
    return __builtin_convertvector(x, vshort);
}

INLINE void store_bytes(uint8_t *bytes, vshort a, vshort b) {
    vbyte narrowed[] = {__builtin_convertvector(a, vbyte), __builtin_convertvector(b, vbyte)};
    memcpy(bytes, narrowed, sizeof narrowed);
}

/* lcs_kernel.supported. */
static bool supported(void) { return true; }

const lcs_kernel lcs_portable = KERNEL("portable", 1, NULL, NULL);

const lcs_kernel *const lcs_kernels[] = {
#if defined(__x86_64__)
    &lcs_avx512,
    &lcs_avx2,
#elif defined(__aarch64__)
    &lcs_neon,
#endif
    &lcs_portable,
    NULL,
};
