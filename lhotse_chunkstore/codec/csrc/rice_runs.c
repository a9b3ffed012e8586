/* Gives the chunks of a run to a Rice kernel, one at a time. chunks.h has the contracts. */
#include "chunks.h"

lcs_status lcs_rice_decode(const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape, size_t start, size_t stop,
                           bool is_double, int tick_power, void *out, size_t *bad_position) {
    size_t row_size = shape.cols * (is_double ? sizeof(double) : sizeof(float));
    for (size_t row = start; row < stop;) {
        size_t position = row / shape.chunk_rows, first_row = position * shape.chunk_rows;
        rice_job job = {
            .bytes = run->data + chunk_start(run, position) + METHOD_SIZE,
            .size = chunk_start(run, position + 1) - chunk_start(run, position) - CHUNK_OVERHEAD,
            .rows = MIN(shape.chunk_rows, shape.rows - first_row),
            .cols = shape.cols,
            .start = row - first_row,
            .stop = MIN(shape.chunk_rows, stop - first_row),
            .is_double = is_double,
            .tick_power = tick_power,
            .out = (uint8_t *)out + (row - start) * row_size,
        };
        lcs_status status = lcs_method(run, position) == METHOD_RICE ? kernel->rice_decode(&job) : LCS_OK;
        if (status != LCS_OK) {
            *bad_position = position;
            return status;
        }
        row = first_row + job.stop;
    }
    return LCS_OK;
}

lcs_status lcs_rice_encode(const lcs_kernel *kernel, const void *values, bool is_double, lcs_shape shape,
                           int tick_power, uint8_t *data, uint64_t *sizes) {
    size_t row_size = shape.cols * (is_double ? sizeof(double) : sizeof(float));
    for (size_t row = 0; row < shape.rows; row += shape.chunk_rows) {
        encode_job job = {
            .values = (const uint8_t *)values + row * row_size,
            .is_double = is_double,
            .rows = MIN(shape.chunk_rows, shape.rows - row),
            .cols = shape.cols,
            .tick_power = tick_power,
            .out = data + METHOD_SIZE,
        };
        if (kernel->rice_encode(&job) != LCS_OK) return LCS_NO_MEMORY;
        *sizes = job.size > 0 ? finish_chunk(data, METHOD_RICE, job.size) : 0;
        data += *sizes++;
    }
    return LCS_OK;
}
