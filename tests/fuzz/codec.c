/* A libFuzzer target. It gives the codec valid checksums over arbitrary content, and requires
 * every kernel to agree with the portable one. scripts/fuzz.sh builds and runs it. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "chunks.h"

static void set_entry(uint8_t *index, size_t place, uint64_t offset) {
    memcpy(index + place * INDEX_ENTRY, &offset, INDEX_ENTRY);
}

/* Buffers are of exactly their size, so that the sanitizer sees any access outside them. */
static float *decode_everywhere(lcs_run run, lcs_shape shape, size_t start, size_t stop) {
    size_t bad, count = (stop - start) * shape.cols;
    if (lcs_seal(&lcs_portable, &run, (uint8_t *)run.data, &bad) != LCS_OK) return NULL;
    float *expected = calloc(count, sizeof(float));
    lcs_status verdict = lcs_decode(&lcs_portable, &run, shape, start, stop, expected, &bad);
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        float *actual = calloc(count, sizeof(float));
        assert(lcs_check(*each, &run, &bad) == LCS_OK);
        assert(lcs_decode(*each, &run, shape, start, stop, actual, &bad) == verdict);
        for (size_t i = 0; verdict == LCS_OK && i < count; i++)
            assert(actual[i] == expected[i] || (isnan(actual[i]) && isnan(expected[i])));
        free(actual);
    }
    if (verdict == LCS_OK) return expected;
    free(expected);
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < 16) return 0;
    lcs_shape shape = {1 + input[0] % 100, 1 + input[1] % 48, 1 + input[2] % 12};
    shape.chunk_rows = MIN(shape.chunk_rows, shape.rows);
    size_t start = input[3] % shape.rows, stop = start + 1 + input[4] % (shape.rows - start);
    size_t slack = input[5] % 16, style = input[6] % 4, edits = input[7] % 8;
    int tick_power = input[8] % 41 - 20;
    const uint8_t *rest = input + 9;
    size_t left = size - 9, count = shape.rows * shape.cols, chunks = lcs_chunk_count(shape);

    /* Valid chunks first, from raw bit patterns or from numbers of about the tick's scale. */
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        const uint8_t *at = rest + i * 4 % (left - 4);
        if (style == 0)
            memcpy(&values[i], at, 4);
        else
            values[i] = ldexpf((int8_t)at[0], tick_power - 3 + (style == 1 ? at[1] % 32 : style == 2 ? at[1] % 8 : 0));
    }
    uint8_t *encoded = malloc(lcs_encoded_bound(shape)), *again = malloc(lcs_encoded_bound(shape));
    uint8_t *index = malloc((chunks + 1) * INDEX_ENTRY);
    uint64_t sizes[100], sizes_again[100], total = 0;
    assert(lcs_encode(&lcs_portable, values, false, shape, tick_power, encoded, sizes) == LCS_OK);
    set_entry(index, 0, 0);
    for (size_t k = 0; k < chunks; k++) set_entry(index, k + 1, total += sizes[k]);
    for (const lcs_kernel *const *each = lcs_kernels; *each != &lcs_portable; each++) {
        if (!(*each)->supported()) continue;
        assert(lcs_encode(*each, values, false, shape, tick_power, again, sizes_again) == LCS_OK);
        assert(!memcmp(sizes, sizes_again, chunks * sizeof *sizes) && !memcmp(encoded, again, total));
    }
    uint8_t *data = calloc(total + slack, 1);
    memcpy(data, encoded, total);
    lcs_run run = {data, total + slack, index, chunks, 7, 3};
    bool refused = false;
    for (size_t k = 0; k < chunks; k++) refused |= !sizes[k];
    float *decoded = decode_everywhere(run, shape, start, stop);
    assert(decoded || refused);
    for (size_t i = 0; decoded && i < (stop - start) * shape.cols; i++)
        assert(fabs((double)decoded[i] - values[start * shape.cols + i]) <= ldexp(0.5, tick_power));
    free(decoded);

    /* Then the same chunks and their index, edited. */
    for (size_t k = 0; total && k < edits && 3 * k + 3 <= left; k++) {
        const uint8_t *edit = rest + left - 3 * k - 3;
        size_t place = edit[0] | (size_t)edit[1] << 8;
        *(edit[2] % 16 ? &data[place % total] : &index[place % ((chunks + 1) * INDEX_ENTRY)]) ^= edit[2] | 1;
    }
    free(decode_everywhere(run, shape, start, stop));

    /* Then all the values as one long chunk with a restart table, whole and edited. */
    lcs_shape whole = {shape.rows, shape.cols, shape.rows};
    size_t table = restart_entries(count) * RESTART_ENTRY;
    uint8_t *single = malloc(lcs_encoded_bound(whole) + table), ends[2 * INDEX_ENTRY] = {0};
    assert(lcs_encode(&lcs_portable, values, false, whole, tick_power, single, sizes) == LCS_OK);
    if (sizes[0]) {
        decode_job job = {.bytes = single + 1, .size = sizes[0] - FRAME_OVERHEAD, .rows = whole.rows, .cols = whole.cols};
        assert(lcs_portable.find_restarts(&job, single + 1 + job.size));
        single[0] = METHOD_LILCOM_RESTARTS;
        single = realloc(single, sizes[0] + table);
        set_entry(ends, 1, sizes[0] + table);
        for (size_t k = 0; k <= edits && k < left / 2; k++) {
            decoded = decode_everywhere((lcs_run){single, sizes[0] + table, ends, 1, 0, 0}, whole, start, stop);
            assert(decoded || k);
            free(decoded);
            single[sizes[0] + table - 1 - (size_t)rest[2 * k] * rest[2 * k] % (sizes[0] + table - 1)] ^= rest[2 * k + 1];
        }
    }
    free(single);

    /* Then the input itself as one chunk, which reaches headers that the encoder never writes. */
    uint8_t *frame = calloc(left + 7, 1);
    frame[0] = METHOD_LILCOM + slack % 4, frame[1] = 'L';
    memcpy(frame + 3, rest, left);
    set_entry(ends, 1, left + 7);
    free(decode_everywhere((lcs_run){frame, left + 7, ends, 1, 0, 0}, whole, start, stop));

    free(frame), free(data), free(index), free(again), free(encoded), free(values);
    return 0;
}
