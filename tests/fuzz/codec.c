/* A libFuzzer target. It gives both codecs valid checksums over arbitrary content, and Fbank arbitrary settings.
 * It requires every kernel to agree with the portable one. scripts/fuzz.sh builds and runs it.
 *
 * Buffers are of exactly their size, so that the sanitizer sees any access outside them. A failure is an abort. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "chunks.h"

/* Small, so that an input runs quickly, yet enough for more chunks than lanes and for several segments. */
#define MAX_ROWS 100
#define MAX_COLS 48
#define MAX_CHUNK_ROWS 12
#define MAX_EDITS 7
#define MAX_LOOSE_STREAMS 20
/* Rice chunks have this many times the rows, to reach several blocks. */
#define RICE_ROW_FACTOR 9

/* Fbank gets an FFT of one of this many sizes, and at most so many frames and bins. */
#define FFT_SIZES 6
#define MAX_FRAMES 19
#define MAX_BINS 9

/* An input is this many bytes of settings, and then its content. */
#define SETTINGS_SIZE 9
/* Leaves the seven bytes of content that fuzz_fbank needs, and so the one float that make_values does. */
#define MIN_INPUT_SIZE 16

/* Two bytes pick an offset, and the third says what to change there. */
#define EDIT_SIZE 3
/* One edit in this many goes to the index. */
#define INDEX_EDIT_ODDS 16

/* How the content becomes values: as the bits of floats, or as signed bytes times a power of two near the tick. */
typedef enum {
    RAW_BITS,
    MANY_SCALES,
    FEW_SCALES,
    ONE_SCALE,
    STYLE_COUNT,
} value_style;

typedef struct {
    lcs_shape shape;
    size_t start, stop; /* the rows to decode */
    size_t slack;       /* bytes after the last chunk: from none to more than the lanes need */
    value_style style;
    size_t edits;
    lcs_format format;
    const uint8_t *content; /* `content_size` bytes */
    size_t content_size;
} fuzz_case;

/* Reads the settings from `size` bytes, at least MIN_INPUT_SIZE. The case points into them. */
static fuzz_case parse_case(const uint8_t *input, size_t size) {
    fuzz_case test = {.content = input + SETTINGS_SIZE, .content_size = size - SETTINGS_SIZE};
    test.shape.rows = 1 + input[0] % MAX_ROWS;
    test.shape.cols = 1 + input[1] % MAX_COLS;
    size_t chunk_rows = 1 + input[2] % MAX_CHUNK_ROWS;
    test.shape.chunk_rows = MIN(chunk_rows, test.shape.rows);
    test.start = input[3] % test.shape.rows;
    test.stop = test.start + 1 + input[4] % (test.shape.rows - test.start);
    test.slack = input[5] % (2 * LANE_SLACK);
    test.style = input[6] % STYLE_COUNT;
    test.edits = input[7] % (MAX_EDITS + 1);
    test.format.tick_power = input[8] % (2 * MAX_TICK_POWER + 1) - MAX_TICK_POWER;
    return test;
}

/* The case's shape as a single chunk. */
static lcs_shape whole_shape(const fuzz_case *test) {
    return (lcs_shape){test->shape.rows, test->shape.cols, test->shape.rows};
}

/* Returns rows * cols floats, for the caller to free. Goes round the content as often as that takes. */
static float *make_values(const fuzz_case *test) {
    /* 32 scales reach codes too large for the encoder, and 8 stay within the lanes. */
    const int scales[STYLE_COUNT] = {[MANY_SCALES] = 32, [FEW_SCALES] = 8, [ONE_SCALE] = 1};
    /* An eighth of a tick, so that values fall between ticks and on ties. */
    int finest_power = test->format.tick_power - 3;
    size_t count = test->shape.rows * test->shape.cols;
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        const uint8_t *bytes = test->content + (i * sizeof(float)) % (test->content_size - sizeof(float));
        if (test->style == RAW_BITS) {
            memcpy(&values[i], bytes, sizeof(float));
        } else {
            values[i] = ldexpf((int8_t)bytes[0], finest_power + bytes[1] % scales[test->style]);
        }
    }
    return values;
}

static size_t item_size(lcs_format format) { return format.is_double ? sizeof(double) : sizeof(float); }

/* Reads item `i` of floats or doubles. */
static double item_at(lcs_format format, const void *items, size_t i) {
    return format.is_double ? ((const double *)items)[i] : ((const float *)items)[i];
}

/* Writes exactly the INDEX_ENTRY_SIZE bytes of entry `position`. */
static void set_entry(uint8_t *index, size_t position, uint64_t offset) {
    memcpy(index + position * INDEX_ENTRY_SIZE, &offset, INDEX_ENTRY_SIZE);
}

/* Seals the run, whose data must be writable, and decodes rows [start, stop) with every kernel. Returns them for the
 * caller to free, or NULL if the run is invalid. */
static void *decode_everywhere(lcs_format format, lcs_run run, lcs_shape shape, size_t start, size_t stop) {
    size_t bad_position;
    if (lcs_seal(&lcs_portable, &run, (uint8_t *)run.data, &bad_position) != LCS_OK) return NULL;
    size_t count = (stop - start) * shape.cols;
    void *expected = calloc(count, item_size(format));
    lcs_status verdict = lcs_decode_as(format, &lcs_portable, &run, shape, start, stop, expected, &bad_position);
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        void *actual = calloc(count, item_size(format));
        assert(lcs_check(*each, &run, &bad_position) == LCS_OK);
        assert(lcs_decode_as(format, *each, &run, shape, start, stop, actual, &bad_position) == verdict);
        for (size_t i = 0; verdict == LCS_OK && i < count; i++) {
            double a = item_at(format, actual, i), b = item_at(format, expected, i);
            assert(a == b || (isnan(a) && isnan(b)));
        }
        free(actual);
    }
    if (verdict == LCS_OK) return expected;
    free(expected);
    return NULL;
}

/* decode_everywhere for one chunk of `size` writable bytes that holds all the case's rows. Returns whether it is valid.
 */
static bool decode_one_chunk(const fuzz_case *test, uint8_t *chunk, size_t size) {
    uint8_t index[2 * INDEX_ENTRY_SIZE] = {0};
    set_entry(index, 1, size);
    lcs_run run = {.data = chunk, .size = size, .index = index, .count = 1};
    void *decoded = decode_everywhere(test->format, run, whole_shape(test), test->start, test->stop);
    bool valid = decoded != NULL;
    free(decoded);
    return valid;
}

/* Encodes rows * cols values with every kernel. Writes the chunks' sizes to `sizes`, which has MAX_ROWS elements, and
 * their sum to *total. Returns the chunks with the case's slack after them, for the caller to free. */
static uint8_t *encode_everywhere(const fuzz_case *test, const void *values, uint64_t *sizes, size_t *total) {
    lcs_format format = test->format;
    __typeof__(lcs_encode) *encode = format.is_rice ? lcs_rice_encode : lcs_encode;
    size_t chunks = lcs_chunk_count(test->shape);
    uint8_t *expected = malloc(lcs_encoded_bound(test->shape));
    uint8_t *actual = malloc(lcs_encoded_bound(test->shape));
    assert(encode(&lcs_portable, values, format.is_double, test->shape, format.tick_power, expected, sizes) == LCS_OK);
    *total = 0;
    for (size_t k = 0; k < chunks; k++) *total += sizes[k];
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        uint64_t actual_sizes[MAX_ROWS];
        assert(encode(*each, values, format.is_double, test->shape, format.tick_power, actual, actual_sizes) == LCS_OK);
        assert(memcmp(sizes, actual_sizes, chunks * sizeof *sizes) == 0);
        assert(memcmp(expected, actual, *total) == 0);
    }
    uint8_t *data = calloc(*total + test->slack, 1);
    memcpy(data, expected, *total);
    free(actual);
    free(expected);
    return data;
}

/* Flips bits in two buffers of the given sizes, neither 0, as the end of the content says. */
static void edit_run(const fuzz_case *test, uint8_t *data, size_t data_size, uint8_t *index, size_t index_size) {
    for (size_t k = 1; k <= test->edits && k * EDIT_SIZE <= test->content_size; k++) {
        const uint8_t *edit = test->content + test->content_size - k * EDIT_SIZE;
        size_t offset = edit[0] | ((size_t)edit[1] << 8);
        uint8_t flips = edit[2] | 1; /* never none */
        if (edit[2] % INDEX_EDIT_ODDS == 0) {
            index[offset % index_size] ^= flips;
        } else {
            data[offset % data_size] ^= flips;
        }
    }
}

/* Reads rows * cols values. Their chunks must decode to within half a tick, or for Rice to the nearest, and are then
 * decoded with edits. */
static void fuzz_short_chunks(const fuzz_case *test, const void *values) {
    uint64_t sizes[MAX_ROWS];
    size_t total;
    uint8_t *data = encode_everywhere(test, values, sizes, &total);
    size_t chunks = lcs_chunk_count(test->shape);
    size_t index_size = (chunks + 1) * INDEX_ENTRY_SIZE;
    uint8_t *index = calloc(index_size, 1);
    uint64_t end = 0;
    bool any_refused = false;
    for (size_t k = 0; k < chunks; k++) {
        end += sizes[k];
        set_entry(index, k + 1, end);
        if (sizes[k] == 0) any_refused = true;
    }
    /* Any tag and first number will do. */
    lcs_run run = {.data = data, .size = total + test->slack, .index = index, .count = chunks, .tag = 7, .first = 3};

    lcs_format format = test->format;
    void *decoded = decode_everywhere(format, run, test->shape, test->start, test->stop);
    assert(decoded || any_refused);
    double tick = ldexp(1, format.tick_power);
    for (size_t i = 0; decoded && i < (test->stop - test->start) * test->shape.cols; i++) {
        double given = item_at(format, values, test->start * test->shape.cols + i), got = item_at(format, decoded, i);
        assert(format.is_rice ? got == rint(given / tick) * tick : fabs(got - given) <= tick / 2);
    }
    free(decoded);

    if (total > 0) edit_run(test, data, total, index, index_size);
    free(decode_everywhere(format, run, test->shape, test->start, test->stop));
    free(index);
    free(data);
}

/* Reads rows * cols values, and decodes them as one chunk with a restart table: whole, and after each edit. */
static void fuzz_long_chunk(const fuzz_case *test, const float *values) {
    lcs_shape shape = whole_shape(test);
    size_t table_size = restart_entries(shape.rows * shape.cols) * RESTART_ENTRY_SIZE;
    uint8_t *chunk = malloc(lcs_encoded_bound(shape) + table_size);
    uint64_t size;
    assert(lcs_encode(&lcs_portable, values, false, shape, test->format.tick_power, chunk, &size) == LCS_OK);
    if (size > 0) {
        decode_job job = {
            .bytes = chunk + METHOD_SIZE, .size = size - CHUNK_OVERHEAD, .rows = shape.rows, .cols = shape.cols};
        assert(lcs_portable.find_restarts(&job, chunk + METHOD_SIZE + job.size));
        chunk[0] = METHOD_LILCOM_RESTARTS;
        size += table_size;
        chunk = realloc(chunk, size);
        for (size_t k = 0; k <= test->edits && k < test->content_size / 2; k++) {
            bool valid = decode_one_chunk(test, chunk, size);
            assert(valid || k > 0);
            /* Two bytes make an edit. Squaring the first favours the end of the chunk, where the table is. */
            const uint8_t *edit = test->content + 2 * k;
            size_t from_end = ((size_t)edit[0] * edit[0]) % (size - METHOD_SIZE);
            chunk[size - 1 - from_end] ^= edit[1];
        }
    }
    free(chunk);
}

/* Decodes the content itself as the bits of a stream, which reaches headers that the encoder never writes. */
static void fuzz_any_stream(const fuzz_case *test) {
    const uint8_t methods[] = {METHOD_LILCOM, METHOD_FUSED, METHOD_LILCOM_RESTARTS, METHOD_FUSED_RESTARTS};
    size_t size = CHUNK_OVERHEAD + STREAM_PREFIX_SIZE + test->content_size;
    uint8_t *chunk = calloc(size, 1);
    chunk[0] = methods[test->slack % sizeof methods]; /* this chunk has no slack, so that setting is free */
    chunk[METHOD_SIZE] = STREAM_MARKER;
    memcpy(chunk + METHOD_SIZE + STREAM_PREFIX_SIZE, test->content, test->content_size);
    decode_one_chunk(test, chunk, size);
    free(chunk);
}

/* Decodes the job alone with the portable kernel, and requires the same of `actual`, its twin, which has been decoded.
 */
static void check_loose_stream(decode_job job, const decode_job *actual) {
    size_t count = (job.stop - job.start) * job.cols;
    float peak = 0;
    job.out = malloc(count * sizeof(float));
    job.peak = &peak;
    bool valid = lcs_portable.decode(&job) == LCS_OK;
    assert(valid ? *actual->peak == peak || (isnan(peak) && isnan(*actual->peak))
                 : *actual->peak == INVALID_STREAM_PEAK);
    for (size_t i = 0; valid && i < count; i++) {
        assert(job.out[i] == actual->out[i] || (isnan(job.out[i]) && isnan(actual->out[i])));
    }
    free(job.out);
}

/* Reads rows * cols values. Makes loose streams of several lengths from them, edits some, and decodes them together. */
static void fuzz_loose_streams(const fuzz_case *test, const float *values) {
    decode_job jobs[MAX_LOOSE_STREAMS], *pointers[MAX_LOOSE_STREAMS];
    float peaks[MAX_LOOSE_STREAMS];
    size_t count = 0, cols = test->shape.cols;
    for (size_t k = 0; k < MIN(MAX_LOOSE_STREAMS, test->content_size); k++) {
        uint8_t choice = test->content[k];
        size_t rows = 1 + choice % MIN(test->shape.rows, MAX_CHUNK_ROWS);
        uint8_t *bytes = malloc(encoded_bound(rows * cols));
        encode_job encoding = {values, false, rows, cols, test->format.tick_power, bytes, 0};
        assert(lcs_portable.encode(&encoding) == LCS_OK);
        bytes = realloc(bytes, MAX(encoding.size, 1));
        if (encoding.size > 0 && k < test->edits) bytes[choice * 7u % encoding.size] ^= choice | 1;
        size_t start = MIN(test->start, rows), stop = MIN(test->stop, rows);
        float *out = malloc((stop - start) * cols * sizeof(float));
        jobs[count] =
            (decode_job){bytes, encoding.size, rows, cols, start, stop, out, test->slack & 1, false, &peaks[count]};
        pointers[count] = &jobs[count];
        count++;
    }
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        assert(lcs_decode_loose(*each, pointers, count) == LCS_OK);
        for (size_t k = 0; k < count; k++) check_loose_stream(jobs[k], &jobs[k]);
    }
    for (size_t k = 0; k < count; k++) {
        free((void *)jobs[k].bytes);
        free(jobs[k].out);
    }
}

/* Reads rows * cols values, and mixes them with themselves in every kernel. The result must be close to libm's. */
static void fuzz_mixing(const fuzz_case *test, const float *values) {
    size_t count = test->shape.rows * test->shape.cols, offset = test->start * test->shape.cols;
    float *powers = malloc(count * sizeof(float)), *out = malloc(count * sizeof(float)), least = 1e-10f;
    mix_term terms[] = {{powers, count, 0, 1}, {powers, count, offset, 0.25f}};
    for (const lcs_kernel *const *each = lcs_kernels; *each; each++) {
        if (!(*each)->supported()) continue;
        float peak = (*each)->peak(values, count);
        for (size_t i = 0; i < count; i++) assert(isnan(peak) || fabsf(values[i]) <= peak);
        (*each)->exponentiate(memcpy(powers, values, count * sizeof(float)), count);
        (*each)->log_of_sum(terms, 2, least, out, count);
        for (size_t i = 0; i < count; i++) {
            float sum = expf(values[i]) + (i < offset ? 0 : 0.25f * expf(values[i - offset]));
            float expected = logf(sum < least ? least : sum);
            assert(out[i] == expected || fabsf(out[i] - expected) < 1e-4f || (isnan(out[i]) && isnan(expected)));
        }
    }
    free(powers);
    free(out);
}

/* Reads rows * cols values, and stretches them to fewer rows or more. Every kernel must give the
 * same values. */
static void fuzz_stretching(const fuzz_case *test, const float *values) {
    size_t rows = test->shape.rows, cols = test->shape.cols, out_rows = MAX(1, test->stop + test->start);
    float *expected = malloc(out_rows * cols * sizeof(float)), *out = malloc(out_rows * cols * sizeof(float));
    lcs_portable.stretch(values, rows, cols, expected, out_rows);
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        (*each)->stretch(values, rows, cols, out, out_rows);
        for (size_t i = 0; i < out_rows * cols; i++)
            assert(out[i] == expected[i] || (isnan(out[i]) && isnan(expected[i])));
    }
    free(expected);
    free(out);
}

/* Reads rows * cols values, and takes them as samples, a window and filters, with the content as the other settings.
 * Every kernel must give the same bits, and no infinity. */
static void fuzz_fbank(const fuzz_case *test, const float *values) {
    const uint8_t *choices = test->content;
    size_t count = test->shape.rows * test->shape.cols, size = (size_t)MIN_FFT_SIZE << choices[0] % FFT_SIZES;
    size_t length = 1 + choices[1] % size, shift = 1 + choices[2] % size, lead = choices[3] % (length + 1);
    size_t frames = MIN(1 + (count + lead - 1) / shift, 1u + choices[4] % MAX_FRAMES), bins = 1 + choices[5] % MAX_BINS;
    size_t weights = bins * (size / 2 + 1), out_size = frames * bins * sizeof(float);
    float *window = malloc(length * sizeof(float)), *filters = calloc(weights, sizeof(float));
    float *expected = malloc(out_size), *out = malloc(out_size);
    for (size_t i = 0; i < length; i++) window[i] = values[i % count];
    for (size_t i = 0; i < weights; i += 1 + choices[i % test->content_size] % size) filters[i] = values[i % count];
    fbank_job job = {values, count, window,  length, shift, lead,     choices[6] & 1,
                     0.97f,  size,  filters, bins,   1e-7f, expected, frames};
    assert(lcs_portable.fbank(&job) == LCS_OK);
    for (size_t i = 0; i < frames * bins; i++) assert(!isinf(expected[i]));
    job.out = out;
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        assert((*each)->fbank(&job) == LCS_OK && memcmp(out, expected, out_size) == 0);
    }
    free(window);
    free(filters);
    free(expected);
    free(out);
}

/* Decodes the content itself as a Rice payload, of a shape small enough for it. */
static void fuzz_any_payload(fuzz_case test) {
    test.shape.cols = 1 + test.shape.cols % 4;
    size_t size = CHUNK_OVERHEAD + test.content_size;
    uint8_t *chunk = calloc(size, 1);
    chunk[0] = METHOD_RICE;
    memcpy(chunk + METHOD_SIZE, test.content, test.content_size);
    decode_one_chunk(&test, chunk, size);
    free(chunk);
}

/* Takes the case through Rice chunks, as floats and as doubles. First makes some of the rows * cols values repeats. */
static void fuzz_rice(fuzz_case test, float *values) {
    size_t cols = test.shape.cols, count = test.shape.rows * cols;
    for (size_t row = 1; row < test.shape.rows; row++) {
        bool repeats = test.content[row / 4 % test.content_size] % 4 == 1;
        if (repeats) memcpy(values + row * cols, values + (row - 1) * cols, cols * sizeof *values);
    }
    test.shape.chunk_rows = MIN(test.shape.chunk_rows * RICE_ROW_FACTOR, test.shape.rows);
    test.format.is_rice = true;
    fuzz_short_chunks(&test, values);
    fuzz_any_payload(test);

    double *doubles = malloc(count * sizeof *doubles);
    for (size_t i = 0; i < count; i++) doubles[i] = values[i] * (1 + 0x1p-30);
    test.format.is_double = true;
    fuzz_short_chunks(&test, doubles);
    free(doubles);
}

/* libFuzzer calls this with each input. Reads exactly its `size` bytes. */
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < MIN_INPUT_SIZE) return 0;
    fuzz_case test = parse_case(input, size);
    float *values = make_values(&test);
    fuzz_short_chunks(&test, values);
    fuzz_long_chunk(&test, values);
    fuzz_any_stream(&test);
    fuzz_loose_streams(&test, values);
    fuzz_mixing(&test, values);
    fuzz_stretching(&test, values);
    fuzz_fbank(&test, values);
    fuzz_rice(test, values);
    free(values);
    return 0;
}
