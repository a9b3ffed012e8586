/* Turns a Rice chunk's residuals into values. Each prediction is a chain along one axis, so the other axis fills the
 * vectors. Written against the operations in shorts.h. */

/* A step of a chain waits about six cycles for the one before it, so this many blocks advance together. */
#define BLOCKS_AT_ONCE 4

/* `block` holds `cols` columns of `rows` residuals, fewer than BLOCK_ROWS, and has room for whole columns. Moves each
 * to where it would be in a whole block. The rows that this adds hold anything. */
INLINE void spread_block(uint16_t *block, size_t rows, size_t cols) {
    for (size_t col = cols; col-- > 0;) {
        uint16_t column[BLOCK_ROWS];
        memcpy(column, block + col * rows, sizeof column);
        memcpy(block + col * BLOCK_ROWS, column, sizeof column);
    }
}

/* Adds the prediction from the left to `count` whole blocks, in place. `count` is at most BLOCKS_AT_ONCE. */
INLINE void add_left(uint16_t *blocks, size_t count, size_t cols, vshort left) {
    vshort previous[BLOCKS_AT_ONCE * PER_COLUMN] = {0};
    for (size_t col = 0; col < cols; col++) {
#pragma GCC unroll 8
        for (size_t k = 0; k < count * PER_COLUMN; k++) {
            uint16_t *at = blocks + (k / PER_COLUMN * cols + col) * BLOCK_ROWS + k % PER_COLUMN * SHORT_LANES;
            previous[k] = load_shorts(at) + scale(previous[k], left);
            store_shorts(at, previous[k]);
        }
    }
}

/* Reads a block from add_left, with SHORT_LANES columns of slack. Adds the prediction from above, and writes
 * BLOCK_ROWS * cols levels in C order, with SHORT_LANES of slack. Unless the block is the first, reads the row before
 * `levels`.
 *
 * The last columns come first: their vectors run over into the next row, which the other columns then put right. */
INLINE void add_up(const uint16_t *block, bool is_first, size_t cols, vshort up, uint16_t *levels) {
    for (size_t end = round_up(cols, SHORT_LANES); end > 0; end -= SHORT_LANES) {
        size_t col = end - SHORT_LANES;
        vshort previous = is_first ? splat_short(0) : load_shorts(levels - cols + col);
        uint16_t *out = levels + col;
#pragma GCC unroll 2
        for (size_t row = 0; row < BLOCK_ROWS; row += PART_LANES) {
            vshort rows[PART_LANES];
            load_across(block + col * BLOCK_ROWS + row, BLOCK_ROWS, rows);
#pragma GCC unroll 8
            for (size_t k = 0; k < PART_LANES; k++, out += cols) {
                previous = rows[k] + scale(previous, up);
                store_shorts(out, previous);
            }
        }
    }
}

/* Undoes both predictions for `blocks` whole blocks of `residuals`, which it overwrites. Has the slack of add_up. */
FUNCTION void find_levels(rice_header header, size_t blocks, size_t cols, uint16_t *residuals, uint16_t *levels) {
    vshort up = splat_short((uint16_t)header.up), left = splat_short((uint16_t)header.left);
    size_t step = BLOCK_ROWS * cols, k = 0;
    for (; k + BLOCKS_AT_ONCE <= blocks; k += BLOCKS_AT_ONCE)
        add_left(residuals + k * step, BLOCKS_AT_ONCE, cols, left);
    for (; k < blocks; k++) add_left(residuals + k * step, 1, cols, left);
    for (k = 0; k < blocks; k++) add_up(residuals + k * step, k == 0, cols, up, levels + k * step);
}

/* What a chunk's stored values are made from. */
typedef struct {
    const int16_t *levels;
    const uint16_t *raw; /* NULL if there are no raw bits */
    rice_header header;
} stored_values;

/* Stored value `i`, in ticks. */
INLINE int32_t ticks_at(stored_values from, size_t i, bool has_raw_bits) {
    uint32_t ticks = (uint32_t)from.levels[i] + (uint32_t)from.header.offset;
    return (int32_t)(has_raw_bits ? ticks << from.header.raw_bits | from.raw[i] : ticks);
}

/* Writes `rows` rows to job->out, from chunk row `row` on, which are within the job's window. Reads as many stored
 * rows, from `stored_row` on. The compiler turns each loop into vector code. */
FUNCTION void write_rows(const rice_job *job, stored_values from, size_t stored_row, size_t row, size_t rows) {
    size_t first = stored_row * job->cols, count = rows * job->cols;
    float tick = power_of_two(job->tick_power);
    if (job->is_double) {
        double *out = (double *)job->out + (row - job->start) * job->cols;
        for (size_t i = 0; i < count; i++) out[i] = ticks_at(from, first + i, from.raw) * (double)tick;
    } else {
        float *out = (float *)job->out + (row - job->start) * job->cols;
#pragma GCC unroll 4
        for (size_t i = 0; i < count; i++) out[i] = (float)ticks_at(from, first + i, from.raw) * tick;
    }
}

/* Writes the job's window to job->out, from the stored rows before its end, and with the repeats put back. */
INLINE void write_window(const rice_job *job, const rice_parts *parts, stored_values from) {
    size_t row = 0, stored_row = 0;
    for (size_t k = 0; row < job->stop; k++) {
        rice_repeat repeat = k < parts->header.repeats ? parts->repeats[k] : (rice_repeat){(uint16_t)job->rows, 0};
        size_t start = MAX(row, job->start), stop = MIN(repeat.first, job->stop);
        if (start < stop) write_rows(job, from, stored_row + start - row, start, stop - start);
        stored_row += repeat.first - row;
        row = (size_t)repeat.first + repeat.count;
        for (size_t copy = MAX(repeat.first, job->start); copy < MIN(row, job->stop); copy++) {
            write_rows(job, from, stored_row - 1, copy, 1);
        }
    }
}

/* lcs_kernel.rice_decode; kernel.h has the contract. Allocates and frees its own scratch. */
FUNCTION lcs_status rice_decode(const rice_job *job) {
    rice_parts parts;
    if (!find_parts(job, &parts)) return LCS_BAD_STREAM;
    size_t cols = job->cols, count = parts.stored_rows * cols;
    /* A window needs the blocks up to its end. */
    size_t blocks = divide_up(MIN(parts.stored_rows, job->stop), BLOCK_ROWS);
    size_t wanted = MIN(count, blocks * BLOCK_ROWS * cols);

    /* Three arrays with a group of slack each. The second holds the high parts until the levels need it. */
    size_t length = round_up(MAX(count, blocks * BLOCK_ROWS * cols), GROUP_VALUES) + GROUP_VALUES;
    void *memory;
    uint16_t *residuals = allocate_aligned(3 * length * sizeof *residuals, &memory);
    if (!residuals) return LCS_NO_MEMORY;
    uint16_t *levels = residuals + length, *raw = parts.header.raw_bits ? levels + length : NULL;

    bool valid = read_highs(job, &parts, count, (uint8_t *)levels);
    if (valid) {
        read_residuals(&parts, count, wanted, (uint8_t *)levels, residuals);
        size_t last_block = (blocks - 1) * BLOCK_ROWS;
        if (parts.stored_rows - last_block < BLOCK_ROWS) {
            spread_block(residuals + last_block * cols, parts.stored_rows - last_block, cols);
        }
        find_levels(parts.header, blocks, cols, residuals, levels);
        if (raw) read_raw_bits(&parts, count, wanted, raw);
        write_window(job, &parts, (stored_values){(const int16_t *)levels, raw, parts.header});
    }
    free(memory);
    return valid ? LCS_OK : LCS_BAD_STREAM;
}
