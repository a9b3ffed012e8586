/* The Rice decoder, from a payload to values. Written against the operations in shorts.h. */

/* ---- From bits to residuals ----
 *
 * This takes the payload apart, and knows nothing of rows or columns beyond their count. */

/* The parts of a payload. Each lies within it, and has the size that the header and the widths call for. */
typedef struct {
    rice_header header;
    const rice_repeat *repeats; /* in order, within the chunk, and none at its first row */
    size_t stored_rows;
    const uint8_t *widths, *raw, *low, *unary;
    size_t unary_size; /* not 0 */
} rice_parts;

/* Reads the job's payload up to the end of its widths, and its last byte. Returns false if the parts do not fit in it,
 * and *parts must then not be used. */
INLINE bool find_parts(const rice_job *job, rice_parts *parts) {
    rice_header *header = &parts->header;
    size_t used = sizeof *header;
    if (job->size < used || job->rows > MAX_RICE_AXIS || job->cols > MAX_RICE_AXIS) return false;
    memcpy(header, job->bytes, sizeof *header);
    if (header->raw_bits > MAX_RAW_BITS || MIN(header->up, header->left) < -MAX_COEFFICIENT) return false;

    parts->repeats = (const rice_repeat *)(job->bytes + used);
    used += header->repeats * sizeof(rice_repeat);
    if (job->size < used) return false;
    parts->stored_rows = job->rows;
    size_t previous_end = 0;
    for (size_t k = 0; k < header->repeats; k++) {
        size_t first = parts->repeats[k].first, count = parts->repeats[k].count;
        if (first <= previous_end || first + count > job->rows) return false;
        previous_end = first + count;
        parts->stored_rows -= count;
    }

    size_t count = parts->stored_rows * job->cols;
    parts->widths = job->bytes + used;
    used += widths_size(count);
    if (job->size < used) return false;
    size_t raw_at = used;
    size_t low_at = raw_at + packed_size(count, header->raw_bits);
    size_t unary_at = low_at;
    for (size_t i = 0; i < count; i += GROUP_VALUES) {
        unary_at += packed_size(MIN(GROUP_VALUES, count - i), width_of(parts->widths, i / GROUP_VALUES));
    }
    /* Each number has a bit in the unary part, and the last byte holds the last. */
    if (job->size < unary_at + (count + 7) / 8 || job->bytes[job->size - 1] == 0) return false;
    parts->raw = job->bytes + raw_at;
    parts->low = job->bytes + low_at;
    parts->unary = job->bytes + unary_at;
    parts->unary_size = job->size - unary_at;
    return true;
}

/* The bytes that list_ones may write: one for each bit of a word. */
#define MAX_ONES (8 * WORD_SIZE)

typedef uint8_t eight_bytes __attribute__((vector_size(8)));

/* For each byte, the positions of its bits that are 1, and their count. */
static struct {
    eight_bytes positions[256];
    size_t counts[256];
} ones_of_byte;

/* Writes all of ones_of_byte, once, when the library is loaded. */
__attribute__((constructor)) static void fill_ones_of_byte(void) {
    for (size_t byte = 0; byte < 256; byte++) {
        for (uint8_t bit = 0; bit < 8; bit++) {
            if (byte >> bit & 1) ones_of_byte.positions[byte][ones_of_byte.counts[byte]++] = bit;
        }
    }
}

/* Reads exactly WORD_SIZE bytes. Writes the positions, 0 to 63, of the bits that are 1 to `out`, which has MAX_ONES
 * bytes, and returns the end of them. It writes eight for each byte and keeps those that count, so it has no branch. */
INLINE uint8_t *list_ones(const uint8_t *bytes, uint8_t *out) {
#pragma GCC unroll 8
    for (uint8_t k = 0; k < WORD_SIZE; k++) {
        size_t byte = bytes[k];
        eight_bytes positions = ones_of_byte.positions[byte] + (uint8_t)(8 * k);
        memcpy(out, &positions, sizeof positions);
        out += ones_of_byte.counts[byte];
    }
    return out;
}

/* To the second-level cache, as the first holds the scratch. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)

/* Reads the unary part, with no slack, and writes the high parts of `count` numbers to `highs`, which has
 * 1 + MAX_ONES bytes of slack. Returns false if it holds another count of numbers.
 *
 * It leaves the memory idle, so it also prefetches the job's output. A word has about 30 numbers, or two cache lines of
 * floats. */
INLINE bool read_highs(const rice_job *job, const rice_parts *parts, size_t count, uint8_t *highs) {
    const uint8_t *bytes = parts->unary, *words_end = bytes + parts->unary_size / WORD_SIZE * WORD_SIZE;
    highs[0] = UINT8_MAX; /* the position before the first bit */
    uint8_t *out = highs + 1, *expected_end = out + count;
    size_t prefetched = 0, out_size = (job->stop - job->start) * job->cols * sizeof(float);
    for (; bytes < words_end; bytes += WORD_SIZE, prefetched += 2 * CACHE_LINE) {
        if (prefetched + CACHE_LINE < out_size) {
            PREFETCH((const uint8_t *)job->out + prefetched);
            PREFETCH((const uint8_t *)job->out + prefetched + CACHE_LINE);
        }
        out = list_ones(bytes, out);
        if (out > expected_end) return false;
    }
    uint8_t last_word[WORD_SIZE] = {0};
    memcpy(last_word, bytes, parts->unary_size % WORD_SIZE);
    if (list_ones(last_word, out) != expected_end) return false;
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) highs[i] = (uint8_t)(highs[i + 1] - highs[i] - 1) % (1 << HIGH_BITS);
    return true;
}

/* Returns the fields of `bits` bits of a group's values [first, first + SHORT_LANES). Reads within the `bits` lines at
 * `lines`. */
INLINE vshort unpack(const uint8_t *lines, unsigned bits, size_t first) {
    if (bits == 0) return splat_short(0);
    size_t bit = first / LINE_WORDS * bits;
    unsigned shift = bit % SHORT_BITS;
    const uint8_t *words = lines + bit / SHORT_BITS * LINE_SIZE + first % LINE_WORDS * sizeof(uint16_t);
    vshort fields = load_shorts(words) >> shift;
    if (shift + bits > SHORT_BITS) fields |= load_shorts(words + LINE_SIZE) << (SHORT_BITS - shift);
    return fields & (uint16_t)((1u << bits) - 1);
}

/* Returns `lines` if its group has `count` = GROUP_VALUES values or more. A shorter one lacks its last lines, so this
 * copies the packed_size(count, bits) bytes that it has to `spare`, which has GROUP_VALUES elements. */
INLINE const uint8_t *whole_group(const uint8_t *lines, size_t count, unsigned bits, uint16_t *spare) {
    return LIKELY(count >= GROUP_VALUES) ? lines : memcpy(spare, lines, packed_size(count, bits));
}

/* Reads `width` lines and GROUP_VALUES high parts, and writes GROUP_VALUES residuals. */
INLINE void read_group(unsigned width, const uint8_t *lines, const uint8_t *highs, uint16_t *residuals) {
#pragma GCC unroll 32
    for (size_t i = 0; i < GROUP_VALUES; i += SHORT_LANES) {
        vshort numbers = load_bytes(highs + i) << width | unpack(lines, width, i);
        store_shorts(residuals + i, (numbers >> 1) ^ -(numbers & 1));
    }
}

/* Writes the first `wanted` of the chunk's `count` residuals. `highs` is from read_highs, and `residuals` has room for
 * `wanted` rounded up to whole groups. */
FUNCTION void read_residuals(const rice_parts *parts, size_t count, size_t wanted, const uint8_t *highs,
                             uint16_t *residuals) {
    const uint8_t *next = parts->low;
    for (size_t i = 0; i < wanted; i += GROUP_VALUES) {
        unsigned width = width_of(parts->widths, i / GROUP_VALUES);
        uint16_t spare[GROUP_VALUES];
        const uint8_t *lines = whole_group(next, count - i, width, spare);
        WITH_CONSTANT_WIDTH(width, read_group, lines, highs + i, residuals + i)
        next += width * LINE_SIZE;
    }
}

/* Writes the raw bits of the first `wanted` of the chunk's `count` values. `raw` has room for `wanted` rounded up to
 * whole groups. */
FUNCTION void read_raw_bits(const rice_parts *parts, size_t count, size_t wanted, uint16_t *raw) {
    unsigned bits = parts->header.raw_bits;
    for (size_t i = 0; i < wanted; i += GROUP_VALUES) {
        uint16_t spare[GROUP_VALUES];
        const uint8_t *lines = whole_group(parts->raw + packed_size(i, bits), count - i, bits, spare);
        for (size_t k = 0; k < GROUP_VALUES; k += SHORT_LANES) store_shorts(raw + i + k, unpack(lines, bits, k));
    }
}

/* ---- From residuals to values ----
 *
 * Each prediction is a chain along one axis, so the other axis fills the vectors. */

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
