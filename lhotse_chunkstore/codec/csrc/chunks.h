/* Runs of chunks, as docs/internals/format.md lays them out: their checksums, and giving them to a kernel. Buffer
 * in, buffer out; nothing here knows of Python or of files. kernel.h defines the words, and what every contract
 * assumes. A `kernel` argument must be one that this processor supports. */
#ifndef LCS_CHUNKS_H
#define LCS_CHUNKS_H

#include "kernel.h"

/* Fixed by our format (docs/internals/format.md). The sizes are in bytes. */
#define INDEX_ENTRY_SIZE 5 /* a little-endian offset */
#define METHOD_SIZE 1      /* before a chunk's payload */
#define CHECKSUM_SIZE 4    /* after it */
#define CHUNK_OVERHEAD (METHOD_SIZE + CHECKSUM_SIZE)
#define MAX_CHUNK_VALUES ((size_t)1 << 30)

/* The first byte of a chunk. These values are on disk, so none may change. Python decodes the first two. */
typedef enum {
    METHOD_RAW = 0,
    METHOD_PCODEC = 1,
    METHOD_LILCOM = 2,          /* a stream in the plain arithmetic */
    METHOD_FUSED = 3,           /* a stream in the fused arithmetic */
    METHOD_LILCOM_RESTARTS = 4, /* plain, followed by a restart table */
    METHOD_FUSED_RESTARTS = 5,  /* fused, followed by a restart table */
    METHOD_RICE = 6,
} lcs_chunk_method;

/* `count` consecutive chunks of one array. The content of `data` and `index` is not trusted. A chunk's *position*
 * counts from the start of the run, and its *number* from the start of the array. */
typedef struct {
    const uint8_t *data; /* `size` bytes; starts with the first chunk, and may go on after the last */
    size_t size;
    const uint8_t *index; /* count + 1 entries: where each chunk starts, and where the last ends */
    size_t count;
    uint64_t tag;   /* the array's */
    uint64_t first; /* the first chunk's number */
} lcs_run;

/* The chunks hold `rows` x `cols` values, `chunk_rows` rows in each but the last. None of the three is 0,
 * chunk_rows <= rows, and chunk_rows * cols <= MAX_CHUNK_VALUES. */
typedef struct {
    size_t rows, cols, chunk_rows;
} lcs_shape;

/* How an array's chunks become values. Lilcom chunks state their own tick, and always give floats. */
typedef struct {
    bool is_rice, is_double;
    int tick_power;
} lcs_format;

/* Reads exactly the INDEX_ENTRY_SIZE bytes of entry `position`, which is at most run->count. */
static inline uint64_t index_entry(const lcs_run *run, size_t position) {
    const uint8_t *entry = run->index + position * INDEX_ENTRY_SIZE;
    uint32_t low;
    memcpy(&low, entry, sizeof low);
    uint64_t fifth_byte = entry[sizeof low];
    return low | fifth_byte << 32;
}

/* Where in run->data the chunk at `position` starts; for run->count, where the last ends. Reads two index entries,
 * and checks neither. */
static inline size_t chunk_start(const lcs_run *run, size_t position) {
    return (size_t)(index_entry(run, position) - index_entry(run, 0));
}

/* Where in run->data the checksum of the chunk at `position`, below run->count, starts. Reads as chunk_start does. */
static inline size_t checksum_start(const lcs_run *run, size_t position) {
    return chunk_start(run, position + 1) - CHECKSUM_SIZE;
}

/* Writes the method before a payload at chunk + METHOD_SIZE, and a checksum of 0 after it. Returns the chunk's size. */
static inline size_t finish_chunk(uint8_t *chunk, lcs_chunk_method method, size_t payload_size) {
    chunk[0] = (uint8_t)method;
    memset(chunk + METHOD_SIZE + payload_size, 0, CHECKSUM_SIZE);
    return payload_size + CHUNK_OVERHEAD;
}

/* The CRC32C of `size` bytes. Reads exactly those. */
uint32_t lcs_crc32c(const lcs_kernel *kernel, const uint8_t *bytes, size_t size);

/* Checks that every chunk lies within the run's data and matches its checksum. Reads the index and the data, with no
 * slack. On LCS_BAD_INDEX or LCS_BAD_CHECKSUM it sets *bad_position, and it writes nothing else. */
lcs_status lcs_check(const lcs_kernel *kernel, const lcs_run *run, size_t *bad_position);

/* Fills in the checksums. `data` is run->data, writable. Reads as lcs_check does, and writes the last CHECKSUM_SIZE
 * bytes of each chunk. On LCS_BAD_INDEX it sets *bad_position, and `data` is unchanged. */
lcs_status lcs_seal(const lcs_kernel *kernel, const lcs_run *run, uint8_t *data, size_t *bad_position);

/* Decodes rows [start, stop) of a run that passed lcs_check and has lcs_chunk_count(shape) chunks, where
 * start <= stop <= shape.rows. `out` holds (stop - start) * shape.cols floats. The rows of chunks that are not lilcom
 * are left untouched.
 *
 * Never reads outside the run's data and index. Slack is optional: with LANE_SLACK - CHECKSUM_SIZE bytes of data after
 * it, the last chunk can go in a lane too.
 *
 * On LCS_BAD_STREAM or LCS_NO_MEMORY it sets *bad_position, and the rows of lilcom chunks in `out` hold anything. */
lcs_status lcs_decode(const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape, size_t start, size_t stop,
                      float *out, size_t *bad_position);

/* No magnitude is negative. */
#define INVALID_STREAM_PEAK -1.0f

/* Decodes `count` loose streams: those that are in no chunk, as in another backend's file. The jobs share their columns
 * and arithmetic, have a `peak`, and have no restarts. Reads each stream, with no slack. Writes each job's `out` and
 * `peak`, and reorders `jobs`. An invalid stream gets INVALID_STREAM_PEAK, and its `out` holds anything.
 *
 * On LCS_NO_MEMORY, every `out` and `peak` holds anything. */
lcs_status lcs_decode_loose(const lcs_kernel *kernel, decode_job **jobs, size_t count);

/* Reads the method byte of the chunk at `position`, below run->count, in a run that passed lcs_check. The byte may be
 * none of the methods above. */
static inline uint8_t lcs_method(const lcs_run *run, size_t position) { return run->data[chunk_start(run, position)]; }

/* Whether a chunk of this method holds a stream. */
static inline bool lcs_is_lilcom(uint8_t method) { return method >= METHOD_LILCOM && method <= METHOD_FUSED_RESTARTS; }

/* The chunks that hold this shape. */
static inline size_t lcs_chunk_count(lcs_shape shape) { return (shape.rows - 1) / shape.chunk_rows + 1; }

/* The bytes that lcs_encode or lcs_rice_encode may write to `data`, slack included. */
static inline size_t lcs_encoded_bound(lcs_shape shape) {
    return lcs_chunk_count(shape) * (encoded_bound(shape.chunk_rows * shape.cols) + CHUNK_OVERHEAD) + RICE_SLACK;
}

/* Encodes `values`: shape.rows * shape.cols floats or doubles in C order, aligned for their type, with no slack.
 * shape.chunk_rows and shape.cols are below CODE_LIMIT, and `tick_power` is at most MAX_TICK_POWER in magnitude.
 *
 * Writes the chunks, end to end and with checksums of 0, to `data`. That must hold lcs_encoded_bound(shape) bytes, as
 * what follows the chunks is used as scratch. Writes each chunk's size to `sizes`, which has lcs_chunk_count(shape)
 * elements. A chunk that lilcom cannot hold within half a tick is left out, with size 0.
 *
 * On LCS_NO_MEMORY, `data` and `sizes` are partly written. */
lcs_status lcs_encode(const lcs_kernel *kernel, const void *values, bool is_double, lcs_shape shape, int tick_power,
                      uint8_t *data, uint64_t *sizes);

/* As lcs_decode, for the Rice chunks of a run. `out` holds floats, or doubles if `is_double`, and `tick_power` is at
 * most MAX_TICK_POWER in magnitude. It has no use for slack. */
lcs_status lcs_rice_decode(const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape, size_t start, size_t stop,
                           bool is_double, int tick_power, void *out, size_t *bad_position);

/* As lcs_encode, but writes Rice chunks. One that a Rice payload cannot hold is left out, with size 0. */
lcs_status lcs_rice_encode(const lcs_kernel *kernel, const void *values, bool is_double, lcs_shape shape,
                           int tick_power, uint8_t *data, uint64_t *sizes);

/* Whether lcs_decode_as decodes a chunk of this method. */
static inline bool lcs_decodes(lcs_format format, uint8_t method) {
    return format.is_rice ? method == METHOD_RICE : lcs_is_lilcom(method);
}

/* Is lcs_rice_decode or lcs_decode, as the format says. */
static inline lcs_status lcs_decode_as(lcs_format format, const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape,
                                       size_t start, size_t stop, void *out, size_t *bad_position) {
    if (!format.is_rice) return lcs_decode(kernel, run, shape, start, stop, out, bad_position);
    return lcs_rice_decode(kernel, run, shape, start, stop, format.is_double, format.tick_power, out, bad_position);
}

#endif
