/* Serves the codec over standard input and output, so that tests can run it under an emulator. Its one argument is a
 * kernel's name. emulated.py is the client, and is trusted to meet the contracts in chunks.h. */
#include <stdio.h>
#include <stdlib.h>

#include "chunks.h"

/* emulated.py knows these values. */
enum {
    CRC = 0,
    CHECK = 1,
    SEAL = 2,
    DECODE = 3,
    ENCODE = 4,
    RESTARTS = 5,
    RICE_DECODE = 6,
    RICE_ENCODE = 7,
    LOOSE = 8,
    EXPONENTIATE = 9,
    LOG_OF_SUM = 10,
    PEAK = 11,
    FBANK = 12,
    STRETCH = 13,
};

enum {
    EXIT_NO_KERNEL = 1,
    EXIT_NO_BUFFER = 2, /* memory or the input ran out */
};

/* The data and then the index follow it. */
typedef struct {
    uint64_t operation, data_size, index_size, tag, first, rows, cols, chunk_rows, start, stop, item_size;
    int64_t tick_power;
} request;

/* `size` bytes of output follow it. */
typedef struct {
    uint64_t status;
    uint64_t number; /* the checksum for CRC, and otherwise the position of a bad chunk */
    uint64_t size;
} reply;

/* Returns `size` bytes of zeros, for the caller to free. It adds one, because a request for none may give NULL. */
static uint8_t *allocate(size_t size) {
    uint8_t *bytes = calloc(size + 1, 1);
    if (!bytes) exit(EXIT_NO_BUFFER);
    return bytes;
}

/* Returns the next `size` bytes of the input, for the caller to free. */
static uint8_t *receive(size_t size) {
    uint8_t *bytes = allocate(size);
    if (fread(bytes, 1, size, stdin) != size) exit(EXIT_NO_BUFFER);
    return bytes;
}

/* The supported kernel of this name, or NULL. */
static const lcs_kernel *find_kernel(const char *name) {
    for (const lcs_kernel *const *each = lcs_kernels; *each; each++) {
        if (strcmp((*each)->name, name) == 0 && (*each)->supported()) return *each;
    }
    return NULL;
}

/* For LOOSE. The index has one for each stream, and the data has the streams end to end. */
typedef struct {
    uint64_t size, rows, start, stop;
} stream_entry;

/* Decodes the streams, in the fused arithmetic if the request has a tag. Returns their peaks and then their windows, in
 * *size bytes for the caller to free. */
static uint8_t *decode_loose(const lcs_kernel *kernel, const request *in, const uint8_t *data,
                             const stream_entry *entries, size_t *size) {
    size_t count = in->index_size / sizeof *entries, floats = count;
    for (size_t k = 0; k < count; k++) floats += (entries[k].stop - entries[k].start) * in->cols;
    *size = floats * sizeof(float);
    float *peaks = (float *)allocate(*size), *out = peaks + count;
    decode_job jobs[count + 1], *pointers[count + 1];
    for (size_t k = 0; k < count; k++) {
        stream_entry each = entries[k];
        jobs[k] =
            (decode_job){data, each.size, each.rows, in->cols, each.start, each.stop, out, in->tag, false, &peaks[k]};
        pointers[k] = &jobs[k];
        data += each.size;
        out += (each.stop - each.start) * in->cols;
    }
    if (lcs_decode_loose(kernel, pointers, count) != LCS_OK) exit(EXIT_NO_BUFFER);
    return (uint8_t *)peaks;
}

/* For LOG_OF_SUM. The index has one for each term, and the data has the floor and then the terms' powers. */
typedef struct {
    uint64_t count, offset;
    double gain;
} term_entry;

/* Writes the request's `rows` floats to `out`. */
static void mix(const lcs_kernel *kernel, const request *in, const float *data, const term_entry *entries, float *out) {
    size_t count = in->index_size / sizeof *entries;
    mix_term terms[count + 1];
    const float *powers = data + 1;
    for (size_t k = 0; k < count; k++) {
        terms[k] = (mix_term){powers, entries[k].count, entries[k].offset, (float)entries[k].gain};
        powers += entries[k].count;
    }
    kernel->log_of_sum(terms, count, data[0], out, in->rows);
}

/* For FBANK, it is the index. The data has the window, the filters and then the samples. */
typedef struct {
    uint64_t length, fft_size, shift, lead, removes_mean;
    float preemphasis, least;
} fbank_entry;

/* Writes the request's `rows` frames of `cols` bins to `out`. */
static lcs_status extract(const lcs_kernel *kernel, const request *in, const float *data, const fbank_entry *entry,
                          float *out) {
    size_t before_samples = entry->length + in->cols * (entry->fft_size / 2 + 1);
    fbank_job job = {
        .samples = data + before_samples,
        .count = in->data_size / sizeof(float) - before_samples,
        .window = data,
        .length = entry->length,
        .shift = entry->shift,
        .lead = entry->lead,
        .removes_mean = entry->removes_mean,
        .preemphasis = entry->preemphasis,
        .fft_size = entry->fft_size,
        .filters = data + entry->length,
        .bins = in->cols,
        .least = entry->least,
        .out = out,
        .frames = in->rows,
    };
    return kernel->fbank(&job);
}

/* Carries out a request, and writes the reply. `data` and `index` have the sizes that it states. SEAL and EXPONENTIATE
 * write `data`. */
static void serve(const lcs_kernel *kernel, const request *in, uint8_t *data, const uint8_t *index) {
    lcs_run run = {data, in->data_size, index, in->index_size / INDEX_ENTRY_SIZE - 1, in->tag, in->first};
    lcs_shape shape = {in->rows, in->cols, MIN(in->chunk_rows, in->rows)};
    lcs_format format = {in->operation >= RICE_DECODE, in->item_size == sizeof(double), (int)in->tick_power};
    lcs_status status = LCS_OK;
    size_t number = 0;
    size_t size = 0;
    uint8_t *out = NULL;
    switch (in->operation) {
    case CRC:
        number = lcs_crc32c(kernel, data, in->data_size);
        break;
    case CHECK:
        status = lcs_check(kernel, &run, &number);
        break;
    case SEAL:
        status = lcs_seal(kernel, &run, data, &number);
        size = in->data_size;
        out = allocate(size);
        memcpy(out, data, size);
        break;
    case DECODE:
    case RICE_DECODE:
        size = (in->stop - in->start) * in->cols * in->item_size;
        out = allocate(size);
        status = lcs_check(kernel, &run, &number);
        if (status == LCS_OK) status = lcs_decode_as(format, kernel, &run, shape, in->start, in->stop, out, &number);
        break;
    case ENCODE:
    case RICE_ENCODE: {
        /* The output is the chunks' sizes, and then the chunks. */
        size_t chunks_offset = lcs_chunk_count(shape) * sizeof(uint64_t);
        size = chunks_offset + lcs_encoded_bound(shape);
        out = allocate(size);
        status = (format.is_rice ? lcs_rice_encode : lcs_encode)(
            kernel, data, format.is_double, shape, format.tick_power, out + chunks_offset, (uint64_t *)out);
        break;
    }
    case LOOSE:
        out = decode_loose(kernel, in, data, (const stream_entry *)index, &size);
        break;
    case EXPONENTIATE: {
        /* The output is the sum, and then the powers. */
        double total = kernel->exponentiate((float *)data, in->data_size / sizeof(float));
        size = sizeof total + in->data_size;
        out = allocate(size);
        memcpy(out, &total, sizeof total);
        memcpy(out + sizeof total, data, in->data_size);
        break;
    }
    case PEAK: {
        float peak = kernel->peak((const float *)data, in->data_size / sizeof(float));
        size = sizeof peak;
        out = memcpy(allocate(size), &peak, size);
        break;
    }
    case LOG_OF_SUM:
        size = in->rows * sizeof(float);
        out = allocate(size);
        mix(kernel, in, (const float *)data, (const term_entry *)index, (float *)out);
        break;
    case STRETCH:
        size = in->rows * in->cols * sizeof(float);
        out = allocate(size);
        kernel->stretch((const float *)data, in->data_size / sizeof(float) / in->cols, in->cols, (float *)out,
                        in->rows);
        break;
    case FBANK:
        size = in->rows * in->cols * sizeof(float);
        out = allocate(size);
        status = extract(kernel, in, (const float *)data, (const fbank_entry *)index, (float *)out);
        break;
    case RESTARTS: {
        decode_job job = {.bytes = data, .size = in->data_size, .rows = in->rows, .cols = in->cols};
        size = restart_entries(in->rows * in->cols) * RESTART_ENTRY_SIZE;
        out = allocate(size);
        if (!kernel->find_restarts(&job, out)) size = 0;
        break;
    }
    }
    reply answer = {status, number, size};
    fwrite(&answer, sizeof answer, 1, stdout);
    if (size > 0) fwrite(out, 1, size, stdout);
    fflush(stdout);
    free(out);
}

/* Serves requests until the input ends. */
int main(int argc, char **argv) {
    const lcs_kernel *kernel = argc == 2 ? find_kernel(argv[1]) : NULL;
    if (!kernel) return EXIT_NO_KERNEL;
    request in;
    while (fread(&in, sizeof in, 1, stdin) == 1) {
        uint8_t *data = receive(in.data_size);
        uint8_t *index = receive(in.index_size);
        serve(kernel, &in, data, index);
        free(data);
        free(index);
    }
    return 0;
}
