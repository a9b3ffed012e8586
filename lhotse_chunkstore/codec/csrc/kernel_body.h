/* The code that all kernels share. A kernel's file defines TARGET, its instruction set, and
 * includes this. It then defines the two CRC steps below, and with LANES the operations of lanes.h. */
#include <stdlib.h>

#define FUNCTION static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET

#include "fit.h"
#include "stream_read.h"
#include "stream_write.h"

#include "restarts.h"

#include "scalar_decode.h"
#include "scalar_encode.h"

#ifdef LANES
#include "lanes.h"

#include "lanes_read.h"

#include "lanes_decode.h"
#include "lanes_encode.h"
#endif

INLINE uint32_t crc_word(uint32_t state, uint64_t word);
INLINE uint32_t crc_byte(uint32_t state, uint8_t byte);

/* A CRC step waits for the one before it, so the streams advance together while all have bytes. */
FUNCTION void crc_streams(uint32_t *states, const uint8_t *const *bytes, const size_t *sizes) {
    uint32_t state[CRC_STREAMS];
    size_t common = SIZE_MAX;
    for (int k = 0; k < CRC_STREAMS; k++) state[k] = states[k], common = MIN(common, sizes[k] & ~(size_t)7);
    for (size_t i = 0; i < common; i += 8)
#pragma GCC unroll 4
        for (int k = 0; k < CRC_STREAMS; k++) state[k] = crc_word(state[k], load_u64(bytes[k] + i));
#pragma GCC unroll 4
    for (int k = 0; k < CRC_STREAMS; k++) {
        size_t i = common;
        for (; i + 8 <= sizes[k]; i += 8) state[k] = crc_word(state[k], load_u64(bytes[k] + i));
        for (; i < sizes[k]; i++) state[k] = crc_byte(state[k], bytes[k][i]);
        states[k] = state[k];
    }
}

#define KERNEL(name, ...) {name, supported, crc_streams, decode_scalar, encode_scalar, find_restarts, __VA_ARGS__}
