/* The code that all kernels share. A kernel's file defines TARGET, its instruction set; LANES, if it does lilcom in
 * vectors; and SHORT_LANES, unless it borrows another kernel's functions for Rice and Fbank. Then it includes this, and
 * defines `supported`, the two CRC operations below, and the operations of lanes.h and shorts.h. So each header here is
 * compiled once for each kernel, and uses the ones included before it. */

#define FUNCTION static TARGET
/* Always inlined, so that a constant argument, such as `fused`, is no branch in the caller's loop. */
#define INLINE static inline __attribute__((always_inline)) TARGET

#include "lilcom_stream.h"

#include "lilcom_restarts.h"
#include "lilcom_scalar.h"

#ifdef LANES
#include "lanes.h"

#include "lilcom_lanes.h"
#endif

#include "mixing.h"
#include "stretching.h"

#ifdef SHORT_LANES
#include "rice_format.h"
#include "shorts.h"

#include "rice_decoder.h"
#include "rice_encoder.h"

#include "fbank.h"
#endif

/* Advances a raw CRC32C state over the 8 bytes of `word`, low byte first. */
INLINE uint32_t crc_word(uint32_t state, uint64_t word);
/* Advances a raw CRC32C state over one byte. */
INLINE uint32_t crc_byte(uint32_t state, uint8_t byte);

/* lcs_kernel.crc; kernel.h has the contract. The chains advance together while all have a whole word left, and then
 * each finishes alone. The pragmas spell out CRC_CHAINS. */
FUNCTION void crc_chains(uint32_t *states, const uint8_t *const *bytes, const size_t *sizes) {
    uint32_t state[CRC_CHAINS];
    size_t common = SIZE_MAX;
    for (int k = 0; k < CRC_CHAINS; k++) {
        state[k] = states[k];
        common = MIN(common, sizes[k] & ~(size_t)(WORD_SIZE - 1));
    }
    for (size_t i = 0; i < common; i += WORD_SIZE) {
#pragma GCC unroll 4
        for (int k = 0; k < CRC_CHAINS; k++) state[k] = crc_word(state[k], load_word(bytes[k] + i));
    }
#pragma GCC unroll 4
    for (int k = 0; k < CRC_CHAINS; k++) {
        size_t i = common;
        for (; i + WORD_SIZE <= sizes[k]; i += WORD_SIZE) state[k] = crc_word(state[k], load_word(bytes[k] + i));
        for (; i < sizes[k]; i++) state[k] = crc_byte(state[k], bytes[k][i]);
        states[k] = state[k];
    }
}

/* lcs_kernel.peak. Each position in a block has a maximum of its own, so that no vector waits for the one before. */
FUNCTION float find_peak(const float *values, size_t count) {
    enum {
        BLOCK = 64
    };
    int32_t largest[BLOCK] = {0};
    size_t done = 0;
    for (; done + BLOCK <= count; done += BLOCK) {
        for (int k = 0; k < BLOCK; k++) largest[k] = MAX(largest[k], (int32_t)(bits_of(values[done + k]) & INT32_MAX));
    }
    float peaks[BLOCK];
    memcpy(peaks, largest, sizeof peaks);
    return largest_magnitude(largest_magnitude(0, peaks, BLOCK), values + done, count - done);
}

/* The initialiser of this file's lcs_kernel. */
#define KERNEL(name, lanes, decode_lanes, encode_lanes)                                   \
    {name,          supported,   crc_chains,  read_header,  decode_scalar, encode_scalar, \
     find_restarts, rice_decode, rice_encode, find_peak,    exponentiate,  log_of_sum,    \
     stretch,       fbank,       lanes,       decode_lanes, encode_lanes}
