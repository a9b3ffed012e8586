/* What a kernel provides: one implementation of the lilcom codec and of CRC32C for one kind of
 * processor. Every kernel writes the same bytes and decodes to the same bits. */
#ifndef LCS_KERNEL_H
#define LCS_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "lilcom values depend on every rounding: build without -ffast-math"
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the C codec needs a little-endian machine"
#endif

#define MAX_LANES 16
#define MAX_AXES 15
#define CRC_STREAMS 4
/* Keep a lane's bit position within 32 bits, and the lanes' scratch memory small. */
#define MAX_LANE_VALUES ((size_t)1 << 19)
#define MAX_LANE_COLS ((size_t)1 << 14)
/* The vector decoder loads 8 bytes at a time, so this many must be readable after a stream. */
#define LANE_SLACK 8

/* A long stream can come with a table of its reader's state after each segment of its codes. */
#define SEGMENT 512
#define RESTART_ENTRY 4

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LIKELY(x) __builtin_expect(!!(x), 1)

typedef enum { LCS_OK, LCS_BAD_INDEX, LCS_BAD_CHECKSUM, LCS_BAD_STREAM, LCS_NO_MEMORY } lcs_status;

/* One lilcom stream to decode. Its rows [start, stop) go to `out`. */
typedef struct {
    const uint8_t *bytes;
    size_t size;
    size_t rows, cols;
    size_t start, stop;
    float *out;
    bool fused;
    bool has_restarts; /* the table follows the stream, and LANE_SLACK bytes can be read there */
} decode_job;

/* One chunk to encode into `out`, which holds encoded_bound() bytes. `size` comes back as 0
 * when lilcom cannot hold the values within half a tick. */
typedef struct {
    const void *values;
    bool is_double;
    size_t rows, cols;
    int tick_power;
    uint8_t *out;
    size_t size;
} encode_job;

typedef struct {
    const char *name;
    bool (*supported)(void);
    /* Advances CRC_STREAMS raw (not inverted) CRC32C states, each over its own bytes. */
    void (*crc)(uint32_t *states, const uint8_t *const *bytes, const size_t *sizes);
    lcs_status (*decode)(const decode_job *job);
    lcs_status (*encode)(encode_job *job);
    /* Fills restart_entries() entries. False if the stream is invalid. */
    bool (*find_restarts)(const decode_job *job, uint8_t *table);
    /* The vector paths take up to `lanes` jobs at once. Each returns a bit for every job that it
     * finished; the others go to the functions above, which alone judge a stream invalid. */
    size_t lanes;
    uint32_t (*decode_lanes)(const decode_job *jobs, size_t count);
    uint32_t (*encode_lanes)(encode_job *jobs, size_t count);
} lcs_kernel;

/* Fastest first, ending with NULL. Check `supported` before using one. */
extern const lcs_kernel *const lcs_kernels[];
extern const lcs_kernel lcs_avx512, lcs_avx2, lcs_neon, lcs_portable;

/* A number takes at most 34 bits, and the bit writer stores 8 bytes at a time. */
static inline size_t encoded_bound(size_t values) { return values * 5 + 64; }

static inline size_t restart_entries(size_t values) { return (values - 1) / SEGMENT; }

static inline uint64_t load_u64(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Copies those of a chunk's values [first, first + count) that lie in the job's window. */
static inline void deliver(const decode_job *job, const float *values, size_t first, size_t count) {
    size_t origin = job->start * job->cols;
    size_t from = MAX(first, origin), to = MIN(first + count, job->stop * job->cols);
    if (from < to)
        memcpy(job->out + (from - origin), values + (from - first), (to - from) * sizeof(float));
}

#endif
