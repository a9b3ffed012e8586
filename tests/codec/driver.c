/* Serves the codec over standard input and output, so that tests can run it under an emulator.
 * A request is 11 numbers and two buffers; see emulated.py. */
#include <stdio.h>
#include <stdlib.h>

#include "chunks.h"

enum { CRC, CHECK, SEAL, DECODE, ENCODE, RESTARTS };

static uint8_t *receive(size_t size) {
    uint8_t *bytes = malloc(size + 1);
    if (!bytes || fread(bytes, 1, size, stdin) != size) exit(2);
    return bytes;
}

int main(int argc, char **argv) {
    const lcs_kernel *const *each = lcs_kernels;
    while (argc == 2 && *each && strcmp((*each)->name, argv[1])) each++;
    if (argc != 2 || !*each || !(*each)->supported()) return 1;
    struct {
        uint64_t operation, data_size, index_size, tag, first, rows, cols, chunk_rows, start, stop;
        int64_t tick_power;
    } in;
    while (fread(&in, sizeof in, 1, stdin) == 1) {
        uint8_t *data = receive(in.data_size), *index = receive(in.index_size);
        lcs_run run = {data, in.data_size, index, in.index_size / INDEX_ENTRY - 1, in.tag, in.first};
        lcs_shape shape = {in.rows, in.cols, MIN(in.chunk_rows, in.rows)};
        size_t bad = 0, size = in.operation == SEAL ? in.data_size : (in.stop - in.start) * in.cols * 4;
        if (in.operation == ENCODE) size = lcs_chunk_count(shape) * 8 + lcs_encoded_bound(shape);
        if (in.operation == RESTARTS) size = restart_entries(in.rows * in.cols) * RESTART_ENTRY;
        uint8_t *out = calloc(size + 1, 1);
        lcs_status status = LCS_OK;
        if (in.operation == CRC) bad = lcs_crc32c(*each, data, in.data_size);
        if (in.operation == CHECK || in.operation == DECODE) status = lcs_check(*each, &run, &bad);
        if (in.operation == SEAL) status = lcs_seal(*each, &run, data, &bad), memcpy(out, data, size);
        if (in.operation == DECODE && status == LCS_OK)
            status = lcs_decode(*each, &run, shape, in.start, in.stop, (float *)out, &bad);
        if (in.operation == ENCODE)
            status = lcs_encode(*each, data, in.data_size == in.rows * in.cols * 8, shape, (int)in.tick_power,
                                out + lcs_chunk_count(shape) * 8, (uint64_t *)out);
        decode_job job = {.bytes = data, .size = in.data_size, .rows = in.rows, .cols = in.cols};
        if (in.operation == RESTARTS && !(*each)->find_restarts(&job, out)) size = 0;
        uint64_t reply[] = {status, bad, size};
        fwrite(reply, sizeof reply, 1, stdout), fwrite(out, 1, size, stdout), fflush(stdout);
        free(data), free(index), free(out);
    }
    return 0;
}
