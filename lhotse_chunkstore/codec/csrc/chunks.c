/* Runs of chunks: their checksums, and how they are dealt to a kernel. chunks.h has the contracts of the lcs_
 * functions. */
#include "chunks.h"

/* ---- Checksums ---- */

/* CRC32C starts from all ones, and inverts its state at the end. */
#define CRC_START (~0u)

uint32_t lcs_crc32c(const lcs_kernel *kernel, const uint8_t *bytes, size_t size) {
    /* The first chain does the work, and the others are empty. */
    uint32_t states[CRC_CHAINS] = {CRC_START};
    const uint8_t *inputs[CRC_CHAINS] = {bytes};
    size_t sizes[CRC_CHAINS] = {size};
    kernel->crc(states, inputs, sizes);
    return ~states[0];
}

/* Is lcs_check if `writable` is NULL, and otherwise lcs_seal with that as its `data`. */
static lcs_status visit_checksums(const lcs_kernel *kernel, const lcs_run *run, uint8_t *writable,
                                  size_t *bad_position) {
    for (size_t position = 0; position < run->count; position++) {
        uint64_t end = index_entry(run, position + 1);
        if (end < index_entry(run, position) + CHUNK_OVERHEAD || end - index_entry(run, 0) > run->size) {
            *bad_position = position;
            return LCS_BAD_INDEX;
        }
    }
    for (size_t base = 0; base < run->count; base += CRC_CHAINS) {
        size_t count = MIN(CRC_CHAINS, run->count - base);
        size_t sizes[CRC_CHAINS];
        const uint8_t *inputs[CRC_CHAINS];
        uint32_t states[CRC_CHAINS];

        /* A checksum covers the tag and the chunk's number first. */
        struct {
            uint64_t tag, number;
        } seeds[CRC_CHAINS];
        for (size_t k = 0; k < CRC_CHAINS; k++) {
            seeds[k].tag = run->tag;
            seeds[k].number = run->first + base + k;
            states[k] = CRC_START;
            inputs[k] = (const uint8_t *)&seeds[k];
            sizes[k] = sizeof seeds[k];
        }
        kernel->crc(states, inputs, sizes);

        /* Then the method and the payload. The chains advance together only while all have bytes, so a spare one
         * repeats the last chunk. A lone chunk has nothing to gain from that. */
        for (size_t k = 0; k < CRC_CHAINS; k++) {
            size_t position = base + MIN(k, count - 1);
            inputs[k] = run->data + chunk_start(run, position);
            sizes[k] = checksum_start(run, position) - chunk_start(run, position);
            if (count == 1 && k > 0) sizes[k] = 0;
        }
        kernel->crc(states, inputs, sizes);

        for (size_t k = 0; k < count; k++) {
            uint32_t checksum = ~states[k];
            size_t offset = checksum_start(run, base + k);
            if (writable) {
                memcpy(writable + offset, &checksum, CHECKSUM_SIZE);
            } else if (memcmp(run->data + offset, &checksum, CHECKSUM_SIZE) != 0) {
                *bad_position = base + k;
                return LCS_BAD_CHECKSUM;
            }
        }
    }
    return LCS_OK;
}

lcs_status lcs_check(const lcs_kernel *kernel, const lcs_run *run, size_t *bad_position) {
    return visit_checksums(kernel, run, NULL, bad_position);
}

lcs_status lcs_seal(const lcs_kernel *kernel, const lcs_run *run, uint8_t *data, size_t *bad_position) {
    return visit_checksums(kernel, run, data, bad_position);
}

/* ---- Lilcom chunks, dealt to the lanes ---- */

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

/* ---- Loose streams from any arrays, dealt to the lanes ---- */

/* For qsort: pointers to jobs, with the most rows first. */
static int by_rows_falling(const void *a, const void *b) {
    size_t rows_a = (*(decode_job *const *)a)->rows, rows_b = (*(decode_job *const *)b)->rows;
    return (rows_a < rows_b) - (rows_a > rows_b);
}

/* How many of the `count` jobs at `sorted`, from the first on, to put in the lanes together. 1 means that the first is
 * better off alone. As in lanes_pay_off, the lanes cost about as much as decoding their longest job twice. */
static size_t next_group(const lcs_kernel *kernel, decode_job *const *sorted, size_t count) {
    const decode_job *first = sorted[0];
    if (!fits_lanes(kernel, first->rows, first->cols)) return 1;
    size_t members = MIN(count, kernel->lanes), rows = 0;
    for (size_t k = 0; k < members; k++) rows += sorted[k]->rows;
    return rows >= 2 * first->rows ? members : 1;
}

/* decode_lanes for 2 to kernel->lanes jobs whose streams lie anywhere. It copies them end to end, into scratch that it
 * allocates and frees. */
static uint32_t decode_gathered(const lcs_kernel *kernel, decode_job *const *group, size_t count) {
    size_t size = 0;
    for (size_t k = 0; k < count; k++) size += group[k]->size;
    uint8_t *bytes = malloc(size + LANE_SLACK), *next = bytes;
    if (!bytes) return 0;
    decode_job jobs[MAX_LANES];
    for (size_t k = 0; k < count; k++) {
        jobs[k] = *group[k];
        jobs[k].bytes = memcpy(next, group[k]->bytes, group[k]->size);
        next += group[k]->size;
    }
    memset(next, 0, LANE_SLACK);
    uint32_t finished = kernel->decode_lanes(jobs, count);
    free(bytes);
    return finished;
}

lcs_status lcs_decode_loose(const lcs_kernel *kernel, decode_job **jobs, size_t count) {
    qsort(jobs, count, sizeof *jobs, by_rows_falling);
    for (size_t k = 0; k < count; k++) *jobs[k]->peak = 0;
    while (count > 0) {
        size_t members = next_group(kernel, jobs, count);
        uint32_t finished = members > 1 ? decode_gathered(kernel, jobs, members) : 0;
        for (size_t k = 0; k < members; k++) {
            if ((finished >> k) & 1) continue;
            *jobs[k]->peak = 0;
            lcs_status status = kernel->decode(jobs[k]);
            if (status == LCS_NO_MEMORY) return status;
            if (status != LCS_OK) *jobs[k]->peak = INVALID_STREAM_PEAK;
        }
        jobs += members;
        count -= members;
    }
    return LCS_OK;
}

/* ---- Rice chunks, one at a time ---- */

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
