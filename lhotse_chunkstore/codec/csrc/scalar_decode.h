/* Decodes any stream, one number at a time. Compiled into every kernel. */

/* A value waits for the one before it, so this many rows are rebuilt at once, each a column behind the row above. Only
 * speed depends on it. The pragmas in rebuild_rows spell it out. */
#define SKEWED_ROWS 8

/* How many codes decode_any_axes reads at a time, into an array on the stack. Only speed depends on it. */
#define CODE_BATCH 256

/* sum + value * coefficient, rounded once if `fused` and otherwise twice. */
INLINE float add_prediction(float sum, float value, float coefficient, bool fused) {
    return fused ? __builtin_fmaf(value, coefficient, sum) : sum + value * coefficient;
}

/* For rebuild_rows, whose buffer `block` is: adds its prediction to the residual at `row` and column diagonal - row.
 * `last` has SKEWED_ROWS floats, the latest value of each row, and this updates last[row]. The rows of a diagonal must
 * be taken from the bottom up, so that last[row - 1] is still the value above. */
INLINE void rebuild_value(float *block, size_t cols, size_t row, size_t diagonal, float *last, float up, float left,
                          bool fused) {
    const float *row_before_block = block - cols;
    float *value = block + row * cols + (diagonal - row);
    float above = row > 0 ? last[row - 1] : row_before_block[diagonal];
    last[row] = add_prediction(last[row] * left, above, up, fused) + *value;
    *value = last[row];
}

/* Overwrites the rows * cols residuals in `block` with their values, for 1 to SKEWED_ROWS rows. Also reads the `cols`
 * floats just before `block`, which are the row above it. */
INLINE void rebuild_rows(float *block, size_t rows, size_t cols, float up, float left, bool fused) {
    float last[SKEWED_ROWS] = {0};
    for (size_t diagonal = 0; diagonal < cols + rows - 1; diagonal++) {
        bool crosses_all_rows = rows == SKEWED_ROWS && diagonal >= SKEWED_ROWS - 1 && diagonal < cols;
        if (crosses_all_rows) {
#pragma GCC unroll 8
            for (size_t k = 1; k <= SKEWED_ROWS; k++) {
                rebuild_value(block, cols, SKEWED_ROWS - k, diagonal, last, up, left, fused);
            }
        } else {
#pragma GCC unroll 8
            for (size_t k = 1; k <= SKEWED_ROWS; k++) {
                size_t row = SKEWED_ROWS - k;
                /* The column, diagonal - row, wraps around for a row that has not begun. */
                if (row < rows && diagonal - row < cols)
                    rebuild_value(block, cols, row, diagonal, last, up, left, fused);
            }
        }
    }
}

/* decode_scalar for a stream with two axes, given `in` and `header` from open_stream. Reads the restart table if the
 * job has one. Allocates and frees its own scratch. */
FUNCTION lcs_status decode_matrix(const decode_job *job, stream_reader *in, const stream_header *header) {
    size_t cols = job->cols;
    size_t block_values = MIN(job->rows, SKEWED_ROWS) * cols;
    /* One allocation of 4-byte items: the row above, a block of values, and a block of codes with the read-ahead. */
    float *above = malloc((cols + 2 * block_values + READ_AHEAD) * sizeof(float));
    if (!above) return LCS_NO_MEMORY;
    float *block = above + cols;
    code_supply supply = {
        .in = *in,
        .table = job->bytes + job->size,
        .entries = job->has_restarts ? restart_entries(job->rows * cols) : 0,
        .total = rows_to_decode(job) * cols,
        .buffer = (int32_t *)(block + block_values),
    };
    float up = header->coefficient[0];
    float left = header->coefficient[1];
    float tick = header->tick;
    memset(above, 0, cols * sizeof(float));
    bool valid = true;
    for (size_t row = 0; row < rows_to_decode(job); row += SKEWED_ROWS) {
        size_t rows = MIN(rows_to_decode(job) - row, SKEWED_ROWS);
        size_t count = rows * cols;
        const int32_t *codes = next_codes(&supply, count);
        valid = codes != NULL;
        if (!valid) break;
        for (size_t i = 0; i < count; i++) block[i] = (float)codes[i] * tick;
        /* Two calls, so that each arithmetic gets a loop of its own. */
        if (job->fused) {
            rebuild_rows(block, rows, cols, up, left, true);
        } else {
            rebuild_rows(block, rows, cols, up, left, false);
        }
        deliver(job, block, row * cols, count);
        memcpy(above, block + count - cols, cols * sizeof(float));
    }
    free(above);
    if (!valid) return LCS_BAD_STREAM;
    /* A stream must end with its last row. */
    return rows_to_decode(job) < job->rows || at_end(&supply.in) ? LCS_OK : LCS_BAD_STREAM;
}

/* decode_scalar for a stream with any axes, given `in` and `header` from open_stream. Advances `in`, and ignores a
 * restart table. Allocates and frees scratch for all the values up to the end of the window. */
FUNCTION lcs_status decode_any_axes(const decode_job *job, stream_reader *in, const stream_header *header) {
    size_t total = rows_to_decode(job) * job->cols;
    size_t index[MAX_AXES] = {0}; /* of value i, on each axis */
    size_t stride[MAX_AXES];
    int last_axis = header->axes - 1;
    stride[last_axis] = 1;
    for (int axis = last_axis; axis > 0; axis--) stride[axis - 1] = stride[axis] * header->shape[axis];
    float *values = malloc(total * sizeof(float));
    if (!values) return LCS_NO_MEMORY;
    int32_t codes[CODE_BATCH];
    bool valid = true;
    for (size_t i = 0; i < total; i++) {
        if (i % CODE_BATCH == 0) {
            valid = read_numbers(in, codes, MIN(total - i, CODE_BATCH));
            if (!valid) break;
        }
        float sum = index[last_axis] ? values[i - 1] * header->coefficient[last_axis] : 0;
        for (int axis = 0; axis < last_axis; axis++) {
            if (index[axis] && header->coefficient[axis] != 0) {
                sum = add_prediction(sum, values[i - stride[axis]], header->coefficient[axis], job->fused);
            }
        }
        values[i] = sum + (float)codes[i % CODE_BATCH] * header->tick;
        /* The next index in C order. */
        for (int axis = last_axis; axis >= 0; axis--) {
            index[axis]++;
            if (index[axis] != header->shape[axis]) break;
            index[axis] = 0;
        }
    }
    if (valid) deliver(job, values, 0, total);
    free(values);
    if (!valid) return LCS_BAD_STREAM;
    /* A stream must end with its last row. */
    return rows_to_decode(job) < job->rows || at_end(in) ? LCS_OK : LCS_BAD_STREAM;
}

/* lcs_kernel.decode; kernel.h has the contract. */
FUNCTION lcs_status decode_scalar(const decode_job *job) {
    stream_reader in;
    stream_header header;
    if (!open_stream(job, &in, &header)) return LCS_BAD_STREAM;
    return header.axes == 2 ? decode_matrix(job, &in, &header) : decode_any_axes(job, &in, &header);
}
