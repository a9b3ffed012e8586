/* Decodes any lilcom chunk, one number at a time. Compiled into every kernel. */

/* A value waits for the one before it, so several rows are rebuilt at once, each a column behind
 * the row above. */
#define SKEWED_ROWS 8

INLINE float add_prediction(float sum, float value, float coefficient, bool fused) {
    return fused ? __builtin_fmaf(value, coefficient, sum) : sum + value * coefficient;
}

/* Turns residuals into values, in place. The row above `block` lies just before it. */
INLINE void rebuild_rows(float *block, size_t rows, size_t cols, float up, float left, bool fused) {
    float last[SKEWED_ROWS] = {0};
    const float *above = block - cols;
    for (size_t step = 0; step < cols + rows - 1; step++) {
        bool inside = rows == SKEWED_ROWS && step >= SKEWED_ROWS - 1 && step < cols;
#define REBUILD(row)                                                                      \
    do {                                                                                  \
        float *value = block + (row) * cols + (step - (row));                             \
        float over = (row) ? last[(row) ? (row) - 1 : 0] : above[step];                   \
        *value = last[row] = add_prediction(last[row] * left, over, up, fused) + *value; \
    } while (0)
        if (inside) {
#pragma GCC unroll 8
            for (size_t k = 1; k <= SKEWED_ROWS; k++) REBUILD(SKEWED_ROWS - k);
        } else {
#pragma GCC unroll 8
            for (size_t k = 1; k <= SKEWED_ROWS; k++)
                if (SKEWED_ROWS - k < rows && step - (SKEWED_ROWS - k) < cols) REBUILD(SKEWED_ROWS - k);
        }
#undef REBUILD
    }
}

FUNCTION lcs_status decode_matrix(const decode_job *job, stream_reader *in, const stream_header *header) {
    size_t cols = job->cols, most = MIN(job->rows, SKEWED_ROWS) * cols;
    float *above = malloc((cols + 2 * most + READ_AHEAD) * sizeof(float));
    if (!above) return LCS_NO_MEMORY;
    float *block = above + cols;
    code_supply supply = {
        .in = *in,
        .table = job->bytes + job->size,
        .entries = job->has_restarts ? restart_entries(job->rows * cols) : 0,
        .total = job->stop * cols,
        .buffer = (int32_t *)(block + most),
    };
    float up = header->coefficient[0], left = header->coefficient[1], tick = header->tick;
    memset(above, 0, cols * sizeof(float));
    bool valid = true;
    for (size_t row = 0; row < job->stop; row += SKEWED_ROWS) {
        size_t rows = MIN(job->stop - row, SKEWED_ROWS), count = rows * cols;
        const int32_t *codes = next_codes(&supply, count);
        if (!(valid = codes != NULL)) break;
        for (size_t i = 0; i < count; i++) block[i] = (float)codes[i] * tick;
        if (job->fused)
            rebuild_rows(block, rows, cols, up, left, true);
        else
            rebuild_rows(block, rows, cols, up, left, false);
        deliver(job, block, row * cols, count);
        memcpy(above, block + count - cols, cols * sizeof(float));
    }
    free(above);
    return valid && (job->stop < job->rows || at_end(&supply.in)) ? LCS_OK : LCS_BAD_STREAM;
}

FUNCTION lcs_status decode_any_axes(const decode_job *job, stream_reader *in, const stream_header *header) {
    size_t total = job->stop * job->cols, index[MAX_AXES] = {0}, stride[MAX_AXES];
    int last = header->axes - 1;
    stride[last] = 1;
    for (int k = last; k > 0; k--) stride[k - 1] = stride[k] * header->shape[k];
    float *values = malloc(total * sizeof(float));
    if (!values) return LCS_NO_MEMORY;
    int32_t codes[256];
    bool valid = true;
    for (size_t i = 0; i < total; i++) {
        if (i % 256 == 0 && !(valid = read_numbers(in, codes, MIN(total - i, 256)))) break;
        float sum = index[last] ? values[i - 1] * header->coefficient[last] : 0;
        for (int k = 0; k < last; k++)
            if (index[k] && header->coefficient[k] != 0)
                sum = add_prediction(sum, values[i - stride[k]], header->coefficient[k], job->fused);
        values[i] = sum + (float)codes[i % 256] * header->tick;
        for (int k = last; k >= 0 && ++index[k] == header->shape[k]; k--) index[k] = 0;
    }
    if (valid) deliver(job, values, 0, total);
    free(values);
    return valid && (job->stop < job->rows || at_end(in)) ? LCS_OK : LCS_BAD_STREAM;
}

FUNCTION lcs_status decode_scalar(const decode_job *job) {
    stream_reader in;
    stream_header header;
    if (!open_stream(job, &in, &header)) return LCS_BAD_STREAM;
    return header.axes == 2 ? decode_matrix(job, &in, &header) : decode_any_axes(job, &in, &header);
}
