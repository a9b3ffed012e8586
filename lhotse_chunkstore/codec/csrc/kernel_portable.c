/* Plain C, for any processor. */
#include "kernel.h"

#define TARGET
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
