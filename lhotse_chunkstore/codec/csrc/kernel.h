/* What a kernel provides: one implementation of both lossy codecs, of CRC32C and of Fbank for one kind of processor.
 * Every kernel writes the same bytes, and decodes and extracts to the same bits. It also mixes, and there kernels
 * differ in the last bits.
 *
 * The words used in this folder (docs/internals/format.md and docs/internals/lilcom.md have the details, and
 * docs/internals/rice.md has Rice's):
 *   chunk     what is stored for some rows: a method byte, a payload and a checksum
 *   run       consecutive chunks with their index
 *   stream    a lilcom payload
 *   code      a value's difference from its prediction, in ticks
 *   number    a code or a header field, folded so that 0, -1, 1, -2 become 0, 1, 2, 3
 *   width     the bits allotted to a number
 *   step      the one or two bits before a number, which give the width of the next
 *   zero run  consecutive numbers of width 0, which a stream stores as a count
 *   lane      one element of a vector: 32 bits for lilcom, and 16 for Rice
 *
 * Every function states what it reads and writes. Unless it says otherwise, a pointer is not NULL, points to one
 * object, and is aligned for its type only, so bytes may lie at any address. Buffers do not overlap, and belong to
 * the caller. "Slack" is memory after the data that a function may touch, and whose content does not matter. */
#ifndef LCS_KERNEL_H
#define LCS_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "lilcom values depend on every rounding: build without -ffast-math"
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the C codec needs a little-endian machine"
#endif

/* Fixed by lilcom's format (docs/internals/lilcom.md). */
#define STREAM_MARKER 'L'     /* the first byte of a stream; the second is 0 */
#define STREAM_PREFIX_SIZE 2  /* those two bytes, after which the bits begin */
#define FIRST_WIDTH_BITS 5    /* the field that opens the bits */
#define MAX_WIDTH 32          /* a number has at most this many bits */
#define MAX_AXES 15           /* the least is 1 */
#define MAX_TICK_POWER 20     /* the least is its negative */
#define COEFFICIENT_SCALE 256 /* a coefficient lies in [-1, 1], and is stored in 256ths */

/* Fixed by our format (docs/internals/format.md). A long stream can come with a restart table, which has an entry of
 * RESTART_ENTRY_SIZE bytes for the reader's state after each segment of SEGMENT_CODES codes. */
#define SEGMENT_CODES 512
#define RESTART_ENTRY_SIZE 4

/* Fixed by our format (docs/internals/rice.md): a Rice chunk has at most this many rows, and this many columns. */
#define MAX_RICE_AXIS UINT16_MAX

/* A float32 is a sign bit, 8 bits of exponent plus the bias, and then the fraction. */
#define FLOAT_FRACTION_BITS 23
#define FLOAT_EXPONENT_BIAS 127

/* Floats from 2^23 to 2^24 are one apart, and this is the middle of that range. Adding so many ticks to a value of
 * under MAX_ROUNDED_TICKS rounds it to whole ticks, and adds their count to the bits of the float. */
#define ROUNDING_TICKS 0x1.8p23f
#define MAX_ROUNDED_TICKS (1 << 22)

/* 64 bytes are a cache line on x86-64, and the widest vector. */
#define CACHE_LINE 64

/* Streams and checksums are loaded and stored in words of 64 bits. */
#define WORD_SIZE 8

/* The encoder's codes and axis lengths are smaller than this in magnitude, so its widths are at most 29. The writer
 * needs them below 31: see begin_stream and write_numbers. */
#define CODE_LIMIT (1 << 28)

/* The lanes of the widest kernel: 512 bits / 32. */
#define MAX_LANES 16
/* Larger chunks stay out of the lanes. The limits keep a lane's bit position within 32 bits (see MAX_LANE_SPAN), and
 * bound the scratch memory. With 64-byte vectors the encoder takes about 64 MiB, at two vectors per value, and the
 * decoder 1 MiB, at one vector per column. */
#define MAX_LANE_VALUES ((size_t)1 << 19)
#define MAX_LANE_COLS ((size_t)1 << 14)
/* The vector decoder may load a word that starts where a stream ends, so this many bytes must be readable there. */
#define LANE_SLACK WORD_SIZE

/* The smallest FFT of Fbank. */
#define MIN_FFT_SIZE 4

/* A CRC instruction waits for the result of the one before it, so this many independent checksums advance together. */
#define CRC_CHAINS 4

/* These two evaluate an argument twice. */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LIKELY(x) __builtin_expect(!!(x), 1)

/* tests/codec/emulated.py knows these values. */
typedef enum {
    LCS_OK = 0,
    LCS_BAD_INDEX = 1,    /* the index gives a chunk too few bytes, or bytes outside the data */
    LCS_BAD_CHECKSUM = 2, /* a chunk does not match its checksum */
    LCS_BAD_STREAM = 3,   /* a payload breaks its format, or is not of the expected shape */
    LCS_NO_MEMORY = 4,    /* scratch memory could not be allocated */
} lcs_status;

/* What a stream says of itself. The arrays have `axes` elements in use. */
typedef struct {
    int axes;
    size_t shape[MAX_AXES];
    float coefficient[MAX_AXES];
    float tick;
} stream_header;

/* One stream to decode. Its bytes are not trusted; the other fields are. */
typedef struct {
    const uint8_t *bytes; /* `size` bytes */
    size_t size;
    size_t rows, cols;  /* the shape that the stream must have; neither is 0 */
    size_t start, stop; /* the window: the rows to deliver, with start < stop <= rows */
    float *out;         /* (stop - start) * cols floats */
    bool fused;         /* the arithmetic: fused or plain */
    bool has_restarts;  /* the restart table is at bytes + size, and at least LANE_SLACK bytes are readable there */
    /* If it is not NULL, all the rows are decoded, and it is raised to their largest_magnitude. The window may then be
     * empty. */
    float *peak;
} decode_job;

/* One Rice payload to decode. Its bytes are not trusted; the other fields are. */
typedef struct {
    const uint8_t *bytes; /* `size` bytes */
    size_t size;
    size_t rows, cols;  /* the chunk's shape; neither is 0 */
    size_t start, stop; /* the window: the rows to deliver, with start < stop <= rows */
    bool is_double;
    int tick_power; /* at most MAX_TICK_POWER in magnitude */
    void *out;      /* (stop - start) * cols floats or doubles */
} rice_job;

/* One chunk's values, to encode as a payload. */
typedef struct {
    const void *values; /* rows * cols floats or doubles in C order, aligned for their type */
    bool is_double;
    size_t rows, cols; /* each from 1 to below CODE_LIMIT */
    int tick_power;    /* at most MAX_TICK_POWER in magnitude */
    uint8_t *out;      /* encoded_bound(rows * cols) bytes; those after the payload are slack */
    size_t size;       /* comes back as the payload's size, or 0 if the codec cannot hold the values */
} encode_job;

/* One of the things that a mix adds up. */
typedef struct {
    const float *powers; /* `count` floats */
    size_t count;
    size_t offset; /* the position in the mix of the first; offset + count does not overflow */
    float gain;
} mix_term;

/* The audio of one cut, to turn into log-mel features. Frame k starts at sample k * shift - lead. Outside the audio
 * lies its mirror image, which repeats the sample at the edge. */
typedef struct {
    const float *samples; /* `count` floats, at least 1 */
    size_t count;
    const float *window; /* `length` floats, from 1 to fft_size */
    size_t length;
    size_t shift, lead; /* no frame starts after the audio, and the lead is at most the length */
    bool removes_mean;
    float preemphasis;
    size_t fft_size;      /* a power of two, at least MIN_FFT_SIZE */
    const float *filters; /* `bins` rows of fft_size / 2 + 1 weights */
    size_t bins;
    float least; /* the floor under a filter's energy: positive and normal */
    float *out;  /* frames * bins floats */
    size_t frames;
} fbank_job;

typedef struct {
    const char *name;

    /* Whether this processor can run the functions below. */
    bool (*supported)(void);

    /* Advances raw (not inverted) CRC32C states: states[k] over the sizes[k] bytes at bytes[k]. Each of the three
     * arrays has CRC_CHAINS elements. Needs no slack. The inputs may overlap, and one of size 0 may be NULL. */
    void (*crc)(uint32_t *states, const uint8_t *const *bytes, const size_t *sizes);

    /* Reads the header at the start of a stream of `size` bytes, with no slack. Returns false if it is invalid, and
     * *header then holds anything. */
    bool (*read_header)(const uint8_t *bytes, size_t size, stream_header *header);

    /* Reads the job's stream and writes its window to job->out. Needs no slack unless the job has restarts. Damage
     * after the window can go unnoticed. On LCS_BAD_STREAM or LCS_NO_MEMORY, job->out may be partly written. */
    lcs_status (*decode)(const decode_job *job);

    /* Reads job->values, writes the stream to job->out, and sets job->size. On LCS_NO_MEMORY it has written nothing. */
    lcs_status (*encode)(encode_job *job);

    /* Reads the job's stream, with no slack, and writes restart_entries(rows * cols) * RESTART_ENTRY_SIZE bytes to
     * `table`. Uses only the job's bytes, size, rows and cols. Returns false if the stream is invalid before its last
     * segment, and `table` may then be partly written. */
    bool (*find_restarts)(const decode_job *job, uint8_t *table);

    /* Reads the job's payload, with no slack, and writes its window to job->out. Whether the payload is valid does not
     * depend on the window. On LCS_BAD_STREAM or LCS_NO_MEMORY it has written nothing. */
    lcs_status (*rice_decode)(const rice_job *job);

    /* As `encode`, but writes a Rice payload, and job->out has RICE_SLACK bytes more. */
    lcs_status (*rice_encode)(encode_job *job);

    /* Returns the largest magnitude among `count` floats, or NaN if any is. Needs no slack. */
    float (*peak)(const float *values, size_t count);

    /* Replaces each of `count` floats by its exponential, and returns their sum. */
    double (*exponentiate)(float *values, size_t count);

    /* Writes `count` floats to `out`: at each position, the logarithm of the sum of the terms that cover it, each times
     * its gain. After the second term, a sum is raised to `least`. What a term has past `count` is not read. `out` may
     * be the powers of a term whose offset is 0. */
    void (*log_of_sum)(const mix_term *terms, size_t term_count, float least, float *out, size_t count);

    /* Resamples `rows` rows of `cols` floats, by cubic interpolation, to the `out_rows` rows of `out`. Neither number
     * of rows is 0, the two arrays do not overlap, and they need no slack. */
    void (*stretch)(const float *values, size_t rows, size_t cols, float *out, size_t out_rows);

    /* Reads the job's samples, window and filters, with no slack, and writes job->out. Its scratch memory does not grow
     * with the audio. On LCS_NO_MEMORY it has written nothing. */
    lcs_status (*fbank)(const fbank_job *job);

    /* With 1 lane, the two functions below are NULL. They take 1 to `lanes` jobs, within MAX_LANE_VALUES and
     * MAX_LANE_COLS, and return a mask with bit k set if they finished job k. The caller gives the other jobs to
     * `decode` or `encode`, which alone report a failure. */
    size_t lanes;

    /* The streams lie in order in one buffer. Reads anywhere from the start of the first to LANE_SLACK bytes after the
     * last. The jobs share their columns and arithmetic, and none has more rows than the one before it. Writes each
     * job's `out`, which holds anything if the job is not finished. */
    uint32_t (*decode_lanes)(const decode_job *jobs, size_t count);

    /* The jobs are float32, and share their shape and tick. Reads their values, with no slack. Writes `out` and `size`
     * of the jobs that it finishes, and leaves the others untouched. */
    uint32_t (*encode_lanes)(encode_job *jobs, size_t count);
} lcs_kernel;

/* Fastest first, ending with NULL. Check `supported` before using one. */
extern const lcs_kernel *const lcs_kernels[];
extern const lcs_kernel lcs_avx512, lcs_avx2, lcs_neon, lcs_portable;

/* A lilcom number takes at most 2 bits of step and MAX_WIDTH of its own: 34 bits, rounded up. A zero run takes fewer.
 * A value in a Rice payload takes at most 35: 16 raw, 15 low, 3 in unary, and its share of a width or a repeat. */
#define MAX_NUMBER_SIZE 5
/* In a stream, 3 bytes for the prefix and the first width, 6 * MAX_NUMBER_SIZE for the header, and WORD_SIZE of slack
 * for put_bits make 41. A Rice payload has 11 bytes of header, and pads two parts by less than 64 each. */
#define MAX_PAYLOAD_OVERHEAD 160
/* The Rice encoder writes a last group whole, in up to 512 bytes, and then keeps only what it needs. */
#define RICE_SLACK 512

/* The bytes that encoding this many values may write, with the slack of a stream. */
static inline size_t encoded_bound(size_t values) { return values * MAX_NUMBER_SIZE + MAX_PAYLOAD_OVERHEAD; }

/* The entries in the restart table for 1 or more values. The last segment needs none, as nothing starts after it. */
static inline size_t restart_entries(size_t values) { return (values - 1) / SEGMENT_CODES; }

/* Reads exactly WORD_SIZE bytes, as a little-endian integer. */
static inline uint64_t load_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Returns `size` uninitialised bytes, aligned to CACHE_LINE, and sets *memory to what the caller must free. With no
 * memory, both are NULL. It aligns by hand, because aligned_alloc fragments glibc's heap. */
static inline void *allocate_aligned(size_t size, void **memory) {
    uint8_t *bytes = malloc(size + CACHE_LINE);
    *memory = bytes;
    return bytes ? bytes + -(uintptr_t)bytes % CACHE_LINE : NULL;
}

/* Whether the kernel has lanes that take streams of this shape. */
static inline bool fits_lanes(const lcs_kernel *kernel, size_t rows, size_t cols) {
    return kernel->lanes > 1 && cols <= MAX_LANE_COLS && rows * cols <= MAX_LANE_VALUES;
}

/* The rows that have to be decoded for a job. */
static inline size_t rows_to_decode(const decode_job *job) { return job->peak ? job->rows : job->stop; }

/* The functions below are always inlined, so that they get the instruction set of the kernel that calls them. */
#define SHARED_INLINE static inline __attribute__((always_inline))

SHARED_INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The largest of `so_far`, which has no sign, and the magnitudes of `count` values. NaN counts as larger than any
 * number. Floats with no sign are in the order of their bits, and a loop over those can go in vectors. */
SHARED_INLINE float largest_magnitude(float so_far, const float *values, size_t count) {
    int32_t largest = (int32_t)bits_of(so_far);
    for (size_t i = 0; i < count; i++) largest = MAX(largest, (int32_t)(bits_of(values[i]) & INT32_MAX));
    memcpy(&so_far, &largest, sizeof so_far);
    return so_far;
}

/* `values` holds `count` floats: a chunk's values [first, first + count), in C order. Copies those that lie in the
 * job's window to their positions in job->out, and raises its peak. */
SHARED_INLINE void deliver(const decode_job *job, const float *values, size_t first, size_t count) {
    if (job->peak) *job->peak = largest_magnitude(*job->peak, values, count);
    size_t window_start = job->start * job->cols;
    size_t from = MAX(first, window_start);
    size_t to = MIN(first + count, job->stop * job->cols);
    if (from < to) memcpy(job->out + (from - window_start), values + (from - first), (to - from) * sizeof(float));
}

#endif
