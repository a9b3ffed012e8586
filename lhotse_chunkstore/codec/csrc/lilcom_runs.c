/* Deals the chunks of a run to the lanes of a lilcom kernel. chunks.h has the contracts of the lcs_ functions. */
#include "chunks.h"

/* Whether the lanes are quicker than decoding job by job, which would go through `scalar_rows` rows in all. Reads only
 * the fields of `first`, the first job.
 *
 * A vector operation costs about as much as two scalar ones, however few lanes are busy. A chunk with restarts can
 * fill the lanes by itself, at about twice the cost per value. */
static bool lanes_pay_off(const lcs_kernel *kernel, const decode_job *first, size_t scalar_rows) {
    size_t break_even_chunks = first->has_restarts ? kernel->lanes / 2 : 2;
    return scalar_rows >= break_even_chunks * first->rows;
}

lcs_status lcs_decode(const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape, size_t start, size_t stop,
                      float *out, size_t *bad_position) {
    size_t position = start / shape.chunk_rows;
    size_t end = start < stop ? (stop - 1) / shape.chunk_rows + 1 : 0;
    while (position < end) {
        /* Collect a job for each lane, all in one arithmetic. */
        decode_job jobs[MAX_LANES];
        size_t positions[MAX_LANES];
        size_t count = 0, scalar_rows = 0;
        for (; position < end && count < kernel->lanes; position++) {
            uint8_t method = lcs_method(run, position);
            if (!lcs_is_lilcom(method)) continue;
            bool fused = method == METHOD_FUSED || method == METHOD_FUSED_RESTARTS;
            if (count > 0 && fused != jobs[0].fused) break;
            size_t first_row = position * shape.chunk_rows;
            size_t first_wanted = MAX(start, first_row);
            decode_job *job = &jobs[count];
            *job = (decode_job){
                .bytes = run->data + chunk_start(run, position) + METHOD_SIZE,
                .size = chunk_start(run, position + 1) - chunk_start(run, position) - CHUNK_OVERHEAD,
                .rows = MIN(shape.chunk_rows, shape.rows - first_row),
                .cols = shape.cols,
                .start = first_wanted - first_row,
                .stop = MIN(shape.chunk_rows, stop - first_row),
                .out = out + (first_wanted - start) * shape.cols,
                .fused = fused,
            };
            if (method == METHOD_LILCOM_RESTARTS || method == METHOD_FUSED_RESTARTS) {
                size_t table_size = restart_entries(job->rows * shape.cols) * RESTART_ENTRY_SIZE;
                /* A payload too short for its table leaves an empty stream, which is invalid. */
                job->size -= MIN(table_size, job->size);
                _Static_assert(RESTART_ENTRY_SIZE + CHECKSUM_SIZE >= LANE_SLACK, "one entry must be slack enough");
                job->has_restarts = table_size > 0;
            }
            scalar_rows += job->stop;
            positions[count] = position;
            count++;
        }

        /* A chunk too near the end of the data has no slack for the lanes. */
        size_t in_lanes = count;
        while (in_lanes > 0 && checksum_start(run, positions[in_lanes - 1]) + LANE_SLACK > run->size) in_lanes--;
        bool use_lanes = in_lanes > 1 && fits_lanes(kernel, shape.chunk_rows, shape.cols) &&
                         lanes_pay_off(kernel, &jobs[0], scalar_rows);
        uint32_t finished = use_lanes ? kernel->decode_lanes(jobs, in_lanes) : 0;

        for (size_t k = 0; k < count; k++) {
            if ((finished >> k) & 1) continue;
            lcs_status status = kernel->decode(&jobs[k]);
            if (status != LCS_OK) {
                *bad_position = positions[k];
                return status;
            }
        }
    }
    return LCS_OK;
}

lcs_status lcs_encode(const lcs_kernel *kernel, const void *values, bool is_double, lcs_shape shape, int tick_power,
                      uint8_t *data, uint64_t *sizes) {
    size_t chunks = lcs_chunk_count(shape);
    size_t row_size = shape.cols * (is_double ? sizeof(double) : sizeof(float));
    size_t slot_size = encoded_bound(shape.chunk_rows * shape.cols) + CHUNK_OVERHEAD;
    for (size_t base = 0; base < chunks; base += kernel->lanes) {
        /* Each job writes to a slot of its own, after the chunks that are done. */
        encode_job jobs[MAX_LANES];
        size_t count = MIN(kernel->lanes, chunks - base);
        size_t full_chunks = 0;
        for (size_t k = 0; k < count; k++) {
            size_t first_row = (base + k) * shape.chunk_rows;
            jobs[k] = (encode_job){
                .values = (const uint8_t *)values + first_row * row_size,
                .is_double = is_double,
                .rows = MIN(shape.chunk_rows, shape.rows - first_row),
                .cols = shape.cols,
                .tick_power = tick_power,
                .out = data + k * slot_size + METHOD_SIZE,
            };
            if (jobs[k].rows == shape.chunk_rows) full_chunks++;
        }

        bool use_lanes = full_chunks > 1 && !is_double && fits_lanes(kernel, shape.chunk_rows, shape.cols);
        uint32_t finished = use_lanes ? kernel->encode_lanes(jobs, full_chunks) : 0;

        /* Encode what the lanes left, and close the gaps between the slots. */
        for (size_t k = 0; k < count; k++) {
            encode_job *job = &jobs[k];
            bool is_finished = (finished >> k) & 1;
            if (!is_finished && kernel->encode(job) != LCS_OK) return LCS_NO_MEMORY;
            memmove(data + METHOD_SIZE, job->out, job->size);
            sizes[base + k] = job->size > 0 ? finish_chunk(data, METHOD_LILCOM, job->size) : 0;
            data += sizes[base + k];
        }
    }
    return LCS_OK;
}
