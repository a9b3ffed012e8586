/* Runs of framed chunks, as docs/format.md lays them out: checksums, and sharing them among a
 * kernel's lanes. Buffer in, buffer out; nothing here knows of Python or of files. */
#ifndef LCS_CHUNKS_H
#define LCS_CHUNKS_H

#include "kernel.h"

#define INDEX_ENTRY 5
#define FRAME_OVERHEAD 5 /* the method before a payload, the checksum after it */
#define MAX_CHUNK_VALUES ((size_t)1 << 30)

enum { METHOD_LILCOM = 2, METHOD_FUSED = 3, METHOD_LILCOM_RESTARTS = 4, METHOD_FUSED_RESTARTS = 5 };

/* `count` consecutive chunks of one array. None of it is trusted. */
typedef struct {
    const uint8_t *data; /* starts with the first chunk, and may go on after the last */
    size_t size;
    const uint8_t *index; /* count + 1 entries */
    size_t count;
    uint64_t tag;
    uint64_t first; /* the first chunk's number in its array */
} lcs_run;

/* The chunks hold `rows` x `cols` values, `chunk_rows` rows in each but the last. */
typedef struct {
    size_t rows, cols, chunk_rows;
} lcs_shape;

uint32_t lcs_crc32c(const lcs_kernel *kernel, const uint8_t *bytes, size_t size);

/* On failure these set `*bad` to the chunk's place in the run. */
lcs_status lcs_check(const lcs_kernel *kernel, const lcs_run *run, size_t *bad);
/* Fills in the checksums. `data` is the run's own, writable. */
lcs_status lcs_seal(const lcs_kernel *kernel, const lcs_run *run, uint8_t *data, size_t *bad);
/* After lcs_check: decodes rows [start, stop) of the lilcom chunks into `out`, leaving the rows
 * of other chunks untouched. */
lcs_status lcs_decode(const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape, size_t start,
                      size_t stop, float *out, size_t *bad);
/* After lcs_check: the method byte of a chunk. */
uint8_t lcs_method(const lcs_run *run, size_t chunk);

static inline bool lcs_is_lilcom(uint8_t method) { return method >= METHOD_LILCOM && method <= METHOD_FUSED_RESTARTS; }
static inline size_t lcs_chunk_count(lcs_shape shape) { return (shape.rows - 1) / shape.chunk_rows + 1; }
static inline size_t lcs_encoded_bound(lcs_shape shape) {
    return lcs_chunk_count(shape) * (encoded_bound(shape.chunk_rows * shape.cols) + FRAME_OVERHEAD);
}

/* Writes unsealed frames, end to end, to `data` (lcs_encoded_bound bytes) and each one's size to
 * `sizes`. A chunk that lilcom cannot hold within half a tick is left out, with size 0. */
lcs_status lcs_encode(const lcs_kernel *kernel, const void *values, bool is_double, lcs_shape shape,
                      int tick_power, uint8_t *data, uint64_t *sizes);

#endif
