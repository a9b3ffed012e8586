/* Deals loose streams, from any arrays, to the lanes of a kernel. chunks.h has the contract. */
#include "chunks.h"

/* For qsort: pointers to jobs, with the most rows first. */
static int by_rows_falling(const void *a, const void *b) {
    size_t rows_a = (*(decode_job *const *)a)->rows, rows_b = (*(decode_job *const *)b)->rows;
    return (rows_a < rows_b) - (rows_a > rows_b);
}

/* How many of the `count` jobs at `sorted`, from the first on, to put in the lanes together. 1 means that the first is
 * better off alone. As in lilcom_runs.c, the lanes cost about as much as decoding their longest job twice. */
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
