/* Turns a chunk's values into the numbers of a Rice payload. It predicts from rounded values, so no step waits for
 * another. Written against the operations in shorts.h; the compiler turns the plain loops into vector code. */

/* A shorter repeat could save fewer bits than its entry takes. */
#define MIN_REPEAT_VALUES (8 * sizeof(rice_repeat))

/* Doubles from 2^52 to 2^53 are one apart, so adding the middle of that range rounds to a whole number. */
#define DOUBLE_ROUNDER 0x1.8p52

typedef struct {
    int32_t least, most;
} tick_range;

/* Is round_to_ticks for floats, but returns false unless all are within what ROUNDING_TICKS can round. Any other value,
 * NaN too, gives the sum another exponent or sign, and so lands outside that range. */
INLINE bool round_small_floats(const encode_job *job, unsigned shift, uint16_t *out, tick_range *range) {
    union {
        float value;
        int32_t bits;
    } rounder = {power_of_two(job->tick_power) * ROUNDING_TICKS}, sum;
    const float *values = job->values;
    int32_t least = INT32_MAX, most = INT32_MIN;
#pragma GCC unroll 2
    for (size_t i = 0, count = job->rows * job->cols; i < count; i++) {
        sum.value = values[i] + rounder.value;
        /* The rounder's low 22 bits are 0, so with no shift there is nothing to subtract. */
        out[i] = (uint16_t)(shift ? ((uint32_t)sum.bits - (uint32_t)rounder.bits) >> shift : (uint32_t)sum.bits);
        least = MIN(least, sum.bits);
        most = MAX(most, sum.bits);
    }
    if (least <= rounder.bits - MAX_ROUNDED_TICKS || most >= rounder.bits + MAX_ROUNDED_TICKS) return false;
    *range = (tick_range){least - rounder.bits, most - rounder.bits};
    return true;
}

/* Reads the job's values, and rounds each to the nearest whole number of ticks. Writes the 16 bits of that from bit
 * `shift` on, which is at most MAX_RAW_BITS, to `out`. Returns false, with `out` holding anything, if a value is not
 * finite, or is over INT32_MAX ticks in magnitude. */
INLINE bool round_to_ticks(const encode_job *job, unsigned shift, uint16_t *out, tick_range *range) {
    if (!job->is_double && round_small_floats(job, shift, out, range)) return true;
    double per_tick = power_of_two(-job->tick_power);
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (size_t i = 0, count = job->rows * job->cols; i < count; i++) {
        double exact = value_at(job, i) * per_tick;
        if (!(__builtin_fabs(exact) <= INT32_MAX)) return false;
        int32_t ticks = (int32_t)((exact + DOUBLE_ROUNDER) - DOUBLE_ROUNDER);
        out[i] = (uint16_t)(ticks >> shift);
        least = MIN(least, ticks);
        most = MAX(most, ticks);
    }
    *range = (tick_range){least, most};
    return true;
}

/* A chunk's values in ticks, in C order. */
typedef struct {
    uint16_t *tops; /* each without its raw bits, modulo 2^16 */
    uint16_t *raw;  /* the low 16 bits of each; NULL if there are no raw bits */
    size_t rows, cols;
} rounded_rows;

/* Reads the two rows that start at these values. */
INLINE bool rows_are_alike(const rounded_rows *chunk, size_t a, size_t b) {
    size_t size = chunk->cols * sizeof *chunk->tops;
    return chunk->tops[a] == chunk->tops[b] && memcmp(chunk->tops + a, chunk->tops + b, size) == 0 &&
           (!chunk->raw || memcmp(chunk->raw + a, chunk->raw + b, size) == 0);
}

/* Takes the repeats out of the chunk, and closes the gaps. Lists them in `repeats`, which has room for one in every
 * MIN_REPEAT_VALUES values, and returns their count. */
FUNCTION uint16_t drop_repeats(rounded_rows *chunk, rice_repeat *repeats) {
    size_t cols = chunk->cols, stored = 0;
    uint16_t count = 0;
    for (size_t row = 0; row < chunk->rows;) {
        size_t alike = 1;
        while (row + alike < chunk->rows && rows_are_alike(chunk, row * cols, (row + alike) * cols)) alike++;
        size_t kept = alike;
        if ((alike - 1) * cols >= MIN_REPEAT_VALUES) {
            repeats[count++] = (rice_repeat){(uint16_t)(row + 1), (uint16_t)(alike - 1)};
            kept = 1;
        }
        if (stored < row) {
            size_t size = kept * cols * sizeof *chunk->tops;
            memmove(chunk->tops + stored * cols, chunk->tops + row * cols, size);
            if (chunk->raw) memmove(chunk->raw + stored * cols, chunk->raw + row * cols, size);
        }
        stored += kept;
        row += alike;
    }
    chunk->rows = stored;
    return count;
}

/* Reads `count` values, and returns the mean, rounded down, of how far each is above `least`. */
INLINE int32_t mean_above(const uint16_t *values, size_t count, uint16_t least) {
    uint64_t sum = 0;
    size_t i = 0;
    for (; i + GROUP_VALUES <= count; i += GROUP_VALUES) sum += sum_group(values + i, least);
    for (; i < count; i++) sum += (uint16_t)(values[i] - least);
    return (int32_t)(sum / count);
}

/* Reads to.rows * to.cols values in C order, and writes them less `centre` to `levels`, as `to` describes. Both arrays
 * have room for whole blocks, and PART_LANES columns of slack. */
INLINE void make_columns(const uint16_t *values, uint16_t centre, level_columns to, uint16_t *levels) {
    for (size_t row = 0; row < to.stride; row += SHORT_LANES) {
        for (size_t col = 0; col < to.cols; col += PART_LANES) {
            vshort columns[PART_LANES];
            load_across(values + row * to.cols + col, to.cols, columns);
#pragma GCC unroll 8
            for (size_t k = 0; k < PART_LANES; k++)
                store_shorts(levels + (col + k) * to.stride + row, columns[k] - centre);
        }
    }
}

/* Writes the number of each level, in the payload's order, with BLOCK_ROWS of slack. In a short block, a column's
 * vector runs over into the next column, which then puts that right. */
INLINE void predict(level_columns from, rice_header header, uint16_t *numbers) {
    vshort up = splat_short((uint16_t)header.up), left = splat_short((uint16_t)header.left);
    for (size_t row = 0; row < from.rows; row += BLOCK_ROWS) {
        size_t height = MIN(BLOCK_ROWS, from.rows - row);
        vshort has_above = rows_within(row, 1, from.rows);
        vshort previous[PER_COLUMN] = {0};
        const uint16_t *column = from.levels + row;
#pragma GCC unroll 4
        for (size_t col = 0; col < from.cols; col++, column += from.stride, numbers += height) {
#pragma GCC unroll 2
            for (size_t k = 0; k < PER_COLUMN; k++) {
                vshort above = load_shorts(column + k * SHORT_LANES - 1);
                vshort change = load_shorts(column + k * SHORT_LANES) - scale(k ? above : above & has_above, up);
                vshort residual = change - scale(previous[k], left);
                previous[k] = change;
                vshort sign = (vshort)((vshort_signed)residual >> (SHORT_BITS - 1));
                store_shorts(numbers + k * SHORT_LANES, (residual << 1) ^ sign);
            }
        }
    }
}

/* Writes the payload of a rounded chunk to `out`, and returns its end. Overwrites the chunk. Its arrays and `scratch`
 * have the length that rice_encode gives them. */
FUNCTION uint8_t *write_payload(rounded_rows chunk, tick_range range, unsigned raw_bits, uint16_t *scratch,
                                uint8_t *out) {
    rice_header header = {.raw_bits = (uint8_t)raw_bits};
    rice_repeat *repeats = (rice_repeat *)(out + sizeof header);
    header.repeats = drop_repeats(&chunk, repeats);
    size_t count = chunk.rows * chunk.cols;

    int32_t least = range.least >> raw_bits, span = (range.most >> raw_bits) - least;
    int32_t mean = mean_above(chunk.tops, count, (uint16_t)least);
    /* The nearest point to the mean that leaves every level within 16 bits. */
    int32_t centre = MIN(MAX(mean, span - INT16_MAX), -INT16_MIN);
    header.offset = least + centre;

    level_columns columns = {scratch, chunk.rows, chunk.cols, round_up(chunk.rows, BLOCK_ROWS)};
    make_columns(chunk.tops, (uint16_t)header.offset, columns, scratch);
    fit_levels(columns, (uint32_t)MAX(centre - 1, span - centre), &header);
    memcpy(out, &header, sizeof header);
    uint16_t *numbers = chunk.tops;
    predict(columns, header, numbers);

    size_t padding = (round_up(count, GROUP_VALUES) - count) * sizeof *numbers;
    memset(numbers + count, 0, padding);
    if (chunk.raw) memset(chunk.raw + count, 0, padding);
    return write_parts(numbers, chunk.raw, raw_bits, count, (uint8_t *)scratch, (uint8_t *)(repeats + header.repeats));
}

/* lcs_kernel.rice_encode; kernel.h has the contract. Allocates and frees its own scratch. */
FUNCTION lcs_status rice_encode(encode_job *job) {
    job->size = 0;
    if (job->rows > MAX_RICE_AXIS || job->cols > MAX_RICE_AXIS) return LCS_OK;
    /* Three arrays, each with room for whole blocks, for the slack of make_columns, and for whole groups. The scratch
     * is not the first, as the value before it is read. */
    size_t length = round_up(round_up(job->rows, BLOCK_ROWS) * (job->cols + PART_LANES), GROUP_VALUES);
    void *memory;
    uint16_t *arrays = allocate_aligned(3 * length * sizeof *arrays, &memory);
    if (!arrays) return LCS_NO_MEMORY;
    rounded_rows chunk = {.tops = arrays, .rows = job->rows, .cols = job->cols};
    tick_range range;
    if (round_to_ticks(job, 0, chunk.tops, &range)) {
        unsigned raw_bits = 0;
        while ((int64_t)(range.most >> raw_bits) - (range.least >> raw_bits) > UINT16_MAX) raw_bits++;
        if (raw_bits > 0) {
            chunk.raw = chunk.tops;
            chunk.tops = arrays + 2 * length;
            round_to_ticks(job, raw_bits, chunk.tops, &range);
        }
        job->size = (size_t)(write_payload(chunk, range, raw_bits, arrays + length, job->out) - job->out);
    }
    free(memory);
    return LCS_OK;
}
