/* Turns a chunk's values into the numbers of a Rice payload. It predicts from rounded values, so no step waits for
 * another. Written against the operations in shorts.h; the compiler turns the plain loops into vector code. */

/* A shorter repeat could save fewer bits than its entry takes. */
#define MIN_REPEAT_VALUES (8 * sizeof(rice_repeat))

/* Doubles from 2^52 to 2^53 are one apart, so adding the middle of that range rounds to a whole number. */
#define DOUBLE_ROUNDER 0x1.8p52

typedef struct {
    int32_t least, most;
} tick_range;

/* Reads `count` floats, and writes each as the nearest whole number of ticks. Returns false, with `ticks` holding
 * anything, unless all are within what ROUNDING_TICKS can round. Any other value, NaN too, gives the sum another
 * exponent or sign, and so lands outside that range. */
INLINE bool round_small_floats(const float *values, size_t count, int tick_power, int32_t *ticks, tick_range *range) {
    union {
        float value;
        uint32_t bits;
    } rounder = {power_of_two(tick_power) * ROUNDING_TICKS}, sum;
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (size_t i = 0; i < count; i++) {
        sum.value = values[i] + rounder.value;
        int32_t rounded = (int32_t)(sum.bits - rounder.bits);
        ticks[i] = rounded;
        least = MIN(least, rounded);
        most = MAX(most, rounded);
    }
    *range = (tick_range){least, most};
    return least > -MAX_ROUNDED_TICKS && most < MAX_ROUNDED_TICKS;
}

/* Reads the job's values, and writes each as the nearest whole number of ticks. Returns false, with `ticks` partly
 * written, if one is not finite, or is over INT32_MAX ticks in magnitude. */
FUNCTION bool round_to_ticks(const encode_job *job, int32_t *ticks, tick_range *range) {
    size_t count = job->rows * job->cols;
    if (!job->is_double && round_small_floats(job->values, count, job->tick_power, ticks, range)) return true;
    double per_tick = power_of_two(-job->tick_power);
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (size_t i = 0; i < count; i++) {
        double exact = value_at(job, i) * per_tick;
        if (!(__builtin_fabs(exact) <= INT32_MAX)) return false;
        ticks[i] = (int32_t)((exact + DOUBLE_ROUNDER) - DOUBLE_ROUNDER);
        least = MIN(least, ticks[i]);
        most = MAX(most, ticks[i]);
    }
    *range = (tick_range){least, most};
    return true;
}

/* Takes the repeats out of `rows` rows of `ticks`, and closes the gaps. Lists them in `repeats`, which has room for one
 * in every MIN_REPEAT_VALUES values, and counts them in header->repeats, which starts at 0. Returns the rows left. */
FUNCTION size_t drop_repeats(int32_t *ticks, size_t rows, size_t cols, rice_repeat *repeats, rice_header *header) {
    size_t row_size = cols * sizeof *ticks, stored = 0;
    for (size_t row = 0; row < rows;) {
        const int32_t *original = ticks + row * cols, *next = original + cols;
        size_t alike = 1;
        for (; row + alike < rows && *next == *original && !memcmp(next, original, row_size); next += cols) alike++;
        size_t kept = alike;
        if ((alike - 1) * cols >= MIN_REPEAT_VALUES) {
            repeats[header->repeats++] = (rice_repeat){(uint16_t)(row + 1), (uint16_t)(alike - 1)};
            kept = 1;
        }
        if (stored < row) memmove(ticks + stored * cols, original, kept * row_size);
        stored += kept;
        row += alike;
    }
    return stored;
}

/* Reads `count` ticks, and writes what is left of each after a right shift by `raw_bits`, less `least`. That is 0 to
 * UINT16_MAX. Returns the mean of those, rounded down. */
INLINE int32_t narrow(const int32_t *ticks, size_t count, unsigned raw_bits, int32_t least, uint16_t *out) {
    uint64_t sum = 0;
    for (size_t start = 0; start < count; start += UINT16_MAX) {
        uint32_t part = 0; /* 32 bits suit the vectors, and hold the sum of this many */
        for (size_t i = start; i < MIN(count, start + UINT16_MAX); i++) {
            uint32_t narrowed = (uint32_t)((ticks[i] >> raw_bits) - least);
            out[i] = (uint16_t)narrowed;
            part += narrowed;
        }
        sum += part;
    }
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
    enum {
        PER_COLUMN = BLOCK_ROWS / SHORT_LANES
    };
    vshort up = splat_short((uint16_t)header.up), left = splat_short((uint16_t)header.left);
    for (size_t row = 0; row < from.rows; row += BLOCK_ROWS) {
        size_t height = MIN(BLOCK_ROWS, from.rows - row);
        vshort has_above = rows_within(row, 1, from.rows);
        vshort previous[PER_COLUMN] = {0};
        const uint16_t *column = from.levels + row;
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

/* Writes the rest of *header, and the payload after its repeats to `out`. Returns the end. `ticks` holds rows * cols
 * values within `range`, and is scratch from then on. `scratch` is three arrays of `length`; see rice_encode. */
FUNCTION uint8_t *encode_ticks(int32_t *ticks, size_t rows, size_t cols, tick_range range, uint16_t *scratch,
                               size_t length, rice_header *header, uint8_t *out) {
    size_t count = rows * cols, padding = round_up(count, GROUP_VALUES) - count;
    uint16_t *numbers = scratch, *levels = scratch + length, *raw = scratch + 2 * length;
    unsigned raw_bits = 0;
    while ((int64_t)(range.most >> raw_bits) - (range.least >> raw_bits) > UINT16_MAX) raw_bits++;
    if (raw_bits > 0) {
        for (size_t i = 0; i < count; i++) raw[i] = (uint16_t)ticks[i];
        memset(raw + count, 0, padding * sizeof *raw);
    }
    int32_t least = range.least >> raw_bits, span = (range.most >> raw_bits) - least;
    int32_t mean = narrow(ticks, count, raw_bits, least, numbers);
    /* The nearest point to the mean that leaves every level within 16 bits. */
    int32_t centre = MIN(MAX(mean, span - INT16_MAX), -INT16_MIN);
    header->raw_bits = (uint8_t)raw_bits;
    header->offset = least + centre;

    level_columns columns = {levels, rows, cols, round_up(rows, BLOCK_ROWS)};
    make_columns(numbers, (uint16_t)centre, columns, levels);
    fit_levels(columns, (uint32_t)MAX(centre - 1, span - centre), header);
    predict(columns, *header, numbers);
    memset(numbers + count, 0, padding * sizeof *numbers);
    return write_parts(numbers, raw, raw_bits, count, (uint8_t *)levels, out);
}

/* lcs_kernel.rice_encode; kernel.h has the contract. Allocates and frees its own scratch. */
FUNCTION lcs_status rice_encode(encode_job *job) {
    job->size = 0;
    if (job->rows > MAX_RICE_AXIS || job->cols > MAX_RICE_AXIS) return LCS_OK;
    /* Each array has room for whole blocks, for the slack of make_columns, and for whole groups. */
    size_t length = round_up(round_up(job->rows, BLOCK_ROWS) * (job->cols + PART_LANES), GROUP_VALUES);
    void *memory;
    int32_t *ticks = allocate_aligned(length * (sizeof(int32_t) + 3 * sizeof(uint16_t)), &memory);
    if (!ticks) return LCS_NO_MEMORY;
    tick_range range;
    if (round_to_ticks(job, ticks, &range)) {
        rice_header header = {0};
        rice_repeat *repeats = (rice_repeat *)(job->out + sizeof header);
        size_t rows = drop_repeats(ticks, job->rows, job->cols, repeats, &header);
        uint8_t *end = encode_ticks(ticks, rows, job->cols, range, (uint16_t *)(ticks + length), length, &header,
                                    (uint8_t *)(repeats + header.repeats));
        memcpy(job->out, &header, sizeof header);
        job->size = (size_t)(end - job->out);
    }
    free(memory);
    return LCS_OK;
}
