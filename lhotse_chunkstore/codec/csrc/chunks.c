#include "chunks.h"

static uint64_t index_entry(const lcs_run *run, size_t i) {
    const uint8_t *entry = run->index + i * INDEX_ENTRY;
    uint32_t low;
    memcpy(&low, entry, sizeof low);
    return low | (uint64_t)entry[4] << 32;
}

static size_t frame_start(const lcs_run *run, size_t chunk) {
    return (size_t)(index_entry(run, chunk) - index_entry(run, 0));
}

uint8_t lcs_method(const lcs_run *run, size_t chunk) { return run->data[frame_start(run, chunk)]; }

uint32_t lcs_crc32c(const lcs_kernel *kernel, const uint8_t *bytes, size_t size) {
    uint32_t states[CRC_STREAMS] = {~0u};
    const uint8_t *streams[CRC_STREAMS] = {bytes};
    size_t sizes[CRC_STREAMS] = {size};
    kernel->crc(states, streams, sizes);
    return ~states[0];
}

/* Compares each chunk's checksum with the stored one, or, given `writable`, stores it. */
static lcs_status visit_checksums(const lcs_kernel *kernel, const lcs_run *run, uint8_t *writable, size_t *bad) {
    for (size_t chunk = 0; chunk < run->count; chunk++) {
        uint64_t end = index_entry(run, chunk + 1);
        if (end < index_entry(run, chunk) + FRAME_OVERHEAD || end - index_entry(run, 0) > run->size) {
            *bad = chunk;
            return LCS_BAD_INDEX;
        }
    }
    for (size_t base = 0; base < run->count; base += CRC_STREAMS) {
        size_t count = MIN(CRC_STREAMS, run->count - base), sizes[CRC_STREAMS];
        const uint8_t *streams[CRC_STREAMS];
        uint32_t states[CRC_STREAMS];
        uint64_t seeds[CRC_STREAMS][2];
        for (size_t k = 0; k < CRC_STREAMS; k++) {
            seeds[k][0] = run->tag, seeds[k][1] = run->first + base + k;
            states[k] = ~0u, streams[k] = (const uint8_t *)seeds[k], sizes[k] = sizeof seeds[k];
        }
        kernel->crc(states, streams, sizes);
        for (size_t k = 0; k < CRC_STREAMS; k++) {
            size_t chunk = base + MIN(k, count - 1); /* a spare stream keeps the others in step */
            streams[k] = run->data + frame_start(run, chunk);
            sizes[k] = frame_start(run, chunk + 1) - frame_start(run, chunk) - 4;
            if (count == 1 && k) sizes[k] = 0;
        }
        kernel->crc(states, streams, sizes);
        for (size_t k = 0; k < count; k++) {
            uint32_t checksum = ~states[k];
            size_t at = frame_start(run, base + k + 1) - 4;
            if (writable) {
                memcpy(writable + at, &checksum, 4);
            } else if (memcmp(run->data + at, &checksum, 4)) {
                *bad = base + k;
                return LCS_BAD_CHECKSUM;
            }
        }
    }
    return LCS_OK;
}

lcs_status lcs_check(const lcs_kernel *kernel, const lcs_run *run, size_t *bad) {
    return visit_checksums(kernel, run, NULL, bad);
}

lcs_status lcs_seal(const lcs_kernel *kernel, const lcs_run *run, uint8_t *data, size_t *bad) {
    return visit_checksums(kernel, run, data, bad);
}

static bool fits_lanes(const lcs_kernel *kernel, lcs_shape shape) {
    return kernel->lanes > 1 && shape.cols <= MAX_LANE_COLS && shape.chunk_rows * shape.cols <= MAX_LANE_VALUES;
}

lcs_status lcs_decode(const lcs_kernel *kernel, const lcs_run *run, lcs_shape shape, size_t start,
                      size_t stop, float *out, size_t *bad) {
    size_t chunk = start / shape.chunk_rows, end = start < stop ? (stop - 1) / shape.chunk_rows + 1 : 0;
    while (chunk < end) {
        decode_job jobs[MAX_LANES];
        size_t places[MAX_LANES], count = 0, rows = 0;
        for (; chunk < end && count < kernel->lanes; chunk++) {
            uint8_t method = lcs_method(run, chunk);
            if (!lcs_is_lilcom(method)) continue;
            bool fused = method == METHOD_FUSED || method == METHOD_FUSED_RESTARTS;
            if (count && fused != jobs[0].fused) break;
            size_t top = chunk * shape.chunk_rows, from = MAX(start, top);
            jobs[count] = (decode_job){
                .bytes = run->data + frame_start(run, chunk) + 1,
                .size = frame_start(run, chunk + 1) - frame_start(run, chunk) - FRAME_OVERHEAD,
                .rows = MIN(shape.chunk_rows, shape.rows - top),
                .cols = shape.cols,
                .start = from - top,
                .stop = MIN(shape.chunk_rows, stop - top),
                .out = out + (from - start) * shape.cols,
                .fused = fused,
            };
            if (method >= METHOD_LILCOM_RESTARTS) {
                size_t table = restart_entries(jobs[count].rows * shape.cols) * RESTART_ENTRY;
                jobs[count].size -= MIN(table, jobs[count].size); /* an empty stream is invalid */
                jobs[count].has_restarts = table > 0; /* an entry and the checksum are slack enough */
            }
            rows += jobs[count].stop;
            places[count++] = chunk;
        }
        size_t in_lanes = count;
        while (in_lanes && frame_start(run, places[in_lanes - 1] + 1) - 4 + LANE_SLACK > run->size) in_lanes--;
        /* A vector step costs about as much as two scalar ones, however few lanes are busy. A
         * chunk with restarts can fill the lanes by itself, at about twice the cost for each value. */
        bool worthwhile = in_lanes > 1 && fits_lanes(kernel, shape) &&
                          rows >= (jobs[0].has_restarts ? kernel->lanes / 2 : 2) * jobs[0].rows;
        uint32_t finished = worthwhile ? kernel->decode_lanes(jobs, in_lanes) : 0;
        for (size_t k = 0; k < count; k++) {
            lcs_status status = finished >> k & 1 ? LCS_OK : kernel->decode(&jobs[k]);
            if (status != LCS_OK) {
                *bad = places[k];
                return status;
            }
        }
    }
    return LCS_OK;
}

lcs_status lcs_encode(const lcs_kernel *kernel, const void *values, bool is_double, lcs_shape shape,
                      int tick_power, uint8_t *data, uint64_t *sizes) {
    size_t chunks = lcs_chunk_count(shape), row_size = shape.cols * (is_double ? 8 : 4);
    size_t slot = encoded_bound(shape.chunk_rows * shape.cols) + FRAME_OVERHEAD;
    for (size_t base = 0; base < chunks; base += kernel->lanes) {
        encode_job jobs[MAX_LANES];
        size_t count = MIN(kernel->lanes, chunks - base), full = 0;
        for (size_t k = 0; k < count; k++) {
            size_t top = (base + k) * shape.chunk_rows;
            jobs[k] = (encode_job){
                .values = (const uint8_t *)values + top * row_size,
                .is_double = is_double,
                .rows = MIN(shape.chunk_rows, shape.rows - top),
                .cols = shape.cols,
                .tick_power = tick_power,
                .out = data + k * slot + 1,
            };
            full += jobs[k].rows == shape.chunk_rows;
        }
        bool worthwhile = full > 1 && !is_double && fits_lanes(kernel, shape);
        uint32_t finished = worthwhile ? kernel->encode_lanes(jobs, full) : 0;
        for (size_t k = 0; k < count; k++) {
            if (!(finished >> k & 1) && kernel->encode(&jobs[k]) != LCS_OK) return LCS_NO_MEMORY;
            sizes[base + k] = jobs[k].size ? jobs[k].size + FRAME_OVERHEAD : 0;
            if (!jobs[k].size) continue;
            memmove(data + 1, jobs[k].out, jobs[k].size);
            data[0] = METHOD_LILCOM;
            memset(data + 1 + jobs[k].size, 0, 4);
            data += sizes[base + k];
        }
    }
    return LCS_OK;
}
