/* Plain C, for any processor. */
#include "kernel.h"

#define TARGET
#include "kernel_body.h"

/* crc_table[k][b] is the CRC of byte b followed by k zero bytes. */
static uint32_t crc_table[8][256];

__attribute__((constructor)) static void fill_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? 0x82F63B78 : 0);
            crc_table[k][byte] = state;
        }
    }
}

INLINE uint32_t crc_byte(uint32_t state, uint8_t byte) { return state >> 8 ^ crc_table[0][(state ^ byte) & 255]; }

INLINE uint32_t crc_word(uint32_t state, uint64_t word) {
    uint32_t next = 0;
    word ^= state;
    for (int k = 0; k < 8; k++) next ^= crc_table[7 - k][word >> 8 * k & 255];
    return next;
}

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
