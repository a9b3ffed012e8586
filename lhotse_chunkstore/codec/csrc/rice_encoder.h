/* The Rice encoder, from a chunk's values to a payload. Written against the operations in shorts.h. */

/* ---- From numbers to bits ----
 *
 * Nothing here knows of rows or columns. */

/* The bits up to the highest one that is set; 0 for 0. */
INLINE unsigned bits_in(uint32_t x) { return x ? 32 - (unsigned)__builtin_clz(x) : 0; }

/* Reads GROUP_VALUES values, and returns the sum of how far each is above `least`, modulo 2^16. The vectors add signed
 * values, so each is lowered by 2^15 for that. */
INLINE uint32_t sum_group(const uint16_t *values, uint16_t least) {
    vpairs sums = {0};
#pragma GCC unroll 16
    for (size_t i = 0; i < GROUP_VALUES; i += SHORT_LANES) {
        sums += multiply_pairs(load_shorts(values + i) - (uint16_t)(least + (1 << 15)), splat_short(1));
    }
    int32_t sum = GROUP_VALUES << 15;
    for (int lane = 0; lane < SHORT_LANES / 2; lane++) sum += sums[lane];
    return (uint32_t)sum;
}

/* Reads a group of `count` numbers, which zeros fill up to GROUP_VALUES. The logarithm of their mean, rounded down, is
 * within 0.002 bits a value of the best width on speech. It also keeps the high parts' mean below 2, whatever the
 * outliers. The width is raised if one of them would not fit in HIGH_BITS. */
INLINE unsigned choose_width(const uint16_t *numbers, size_t count) {
    uint32_t sum = sum_group(numbers, 0);
    uint16_t bits_seen = 0;
    for (size_t i = 0; i < GROUP_VALUES; i++) bits_seen |= numbers[i];
    uint32_t mean = LIKELY(count == GROUP_VALUES) ? sum / GROUP_VALUES : sum / (uint32_t)count;
    return bits_in(mean >> 1 | (uint32_t)bits_seen >> HIGH_BITS);
}

/* Reads GROUP_VALUES values, and writes their low `bits` bits as that many lines. */
INLINE void pack(unsigned bits, const uint16_t *values, uint8_t *lines) {
    for (size_t lane = 0; bits > 0 && lane < LINE_WORDS; lane += SHORT_LANES) {
        vshort words = splat_short(0);
#pragma GCC unroll 16
        for (size_t k = 0; k < GROUP_VALUES / LINE_WORDS; k++) {
            vshort fields = load_shorts(values + k * LINE_WORDS + lane) & (uint16_t)((1u << bits) - 1);
            unsigned shift = k * bits % SHORT_BITS;
            words |= fields << shift;
            if (shift + bits < SHORT_BITS) continue;
            store_shorts(lines + k * bits / SHORT_BITS * LINE_SIZE + lane * sizeof(uint16_t), words);
            words = shift + bits > SHORT_BITS ? fields >> (SHORT_BITS - shift) : splat_short(0);
        }
    }
}

/* Reads GROUP_VALUES numbers. Writes `width` lines, and their GROUP_VALUES high parts. */
INLINE void split_group(unsigned width, const uint16_t *numbers, uint8_t *lines, uint8_t *highs) {
    pack(width, numbers, lines);
#pragma GCC unroll 8
    for (size_t i = 0; i < GROUP_VALUES; i += 2 * SHORT_LANES) {
        store_bytes(highs + i, load_shorts(numbers + i) >> width, load_shorts(numbers + i + SHORT_LANES) >> width);
    }
}

#define EIGHTS (GROUP_VALUES / 8)
#define HALF_WORD_BITS 32

typedef uint32_t vhalves __attribute__((vector_size(sizeof(vshort))));
typedef uint64_t vwords __attribute__((vector_size(sizeof(vshort))));

/* Reads GROUP_VALUES high parts. For each eight, writes their bits in unary, and the count of those bits. If four take
 * more than a half word, the count is over 255 instead, and the bits are anything. */
INLINE void join_eights(const uint8_t *highs, uint64_t *bits, uint64_t *counts) {
#pragma GCC unroll 2
    for (size_t i = 0; i < EIGHTS; i += sizeof(vwords) / WORD_SIZE) {
        vhalves four = (vhalves)load_shorts(highs + 8 * i), ones = {0}, one = ones + 1;
        /* Each byte becomes the place of its 1: the sum of the bytes up to it, and the count of those before it. */
        vhalves places = four + (four << 8);
        places += (places << 16) + 0x03020100;
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) ones |= one << (places >> (8 * k) & (HALF_WORD_BITS - 1));
        vwords lasts = (vwords)(places >> 24), too_long = (vwords)(places & 0xE0000000);
        vwords first_count = (lasts & (HALF_WORD_BITS - 1)) + 1;
        vwords joined = ((vwords)ones & UINT32_MAX) | (vwords)ones >> HALF_WORD_BITS << first_count;
        store_shorts(bits + i, (vshort)joined);
        store_shorts(counts + i, (vshort)(first_count + (lasts >> HALF_WORD_BITS) + 1 + (too_long >> 2)));
    }
}

/* Reads `count` high parts, each below 2^HIGH_BITS, and appends each as zeros and a final 1. */
INLINE void put_one_by_one(stream_writer *out, const uint8_t *highs, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t half = highs[i] / 2u, rest = highs[i] + 1 - half; /* the whole can be over MAX_PUT_BITS */
        put_bits(out, 0, half);
        put_bits(out, (uint64_t)1 << (rest - 1), rest);
    }
}

/* Reads `count` high parts, with slack up to a whole group. Writes them in unary, with WORD_SIZE bytes of slack, and
 * returns the end. Sixteen take 34 bits on average, so they nearly always go at once. */
FUNCTION uint8_t *write_unary(const uint8_t *highs, size_t count, uint8_t *bytes) {
    stream_writer out = {.next = bytes};
    for (size_t first = 0; first < count; first += GROUP_VALUES, highs += GROUP_VALUES) {
        uint64_t bits[EIGHTS], counts[EIGHTS];
        join_eights(highs, bits, counts);
        size_t in_group = MIN(GROUP_VALUES, count - first), eights = in_group / 16 * 2;
#pragma GCC unroll 2
        for (size_t i = 0; i < eights; i += 2) {
            if (LIKELY(counts[i] + counts[i + 1] <= MAX_PUT_BITS)) {
                put_bits(&out, bits[i] | bits[i + 1] << counts[i], (uint32_t)(counts[i] + counts[i + 1]));
            } else {
                put_one_by_one(&out, highs + 8 * i, 16);
            }
        }
        put_one_by_one(&out, highs + 8 * eights, in_group - 8 * eights);
    }
    return bytes + end_stream(&out, bytes);
}

/* Writes the widths, the raw bits, the low bits and the unary part for `count` values, and returns their end. Needs
 * RICE_SLACK bytes of slack there. `numbers` and `raw` have zeros after their `count` values up to a whole
 * group, and `highs` is scratch of as many bytes. */
FUNCTION uint8_t *write_parts(const uint16_t *numbers, const uint16_t *raw, unsigned raw_bits, size_t count,
                              uint8_t *highs, uint8_t *out) {
    uint8_t *widths = memset(out, 0, widths_size(count));
    out += widths_size(count);
    for (size_t i = 0; raw_bits > 0 && i < count; i += GROUP_VALUES) {
        pack(raw_bits, raw + i, out + packed_size(i, raw_bits));
    }
    out += packed_size(count, raw_bits);
    for (size_t i = 0; i < count; i += GROUP_VALUES) {
        size_t group = i / GROUP_VALUES, in_group = MIN(GROUP_VALUES, count - i);
        unsigned width = choose_width(numbers + i, in_group);
        widths[group / 2] |= (uint8_t)(width << (group % 2 * WIDTH_BITS));
        WITH_CONSTANT_WIDTH(width, split_group, numbers + i, out, highs + i)
        out += packed_size(in_group, width);
    }
    return write_unary(highs, count, out);
}

/* ---- Choosing the two coefficients ----
 *
 * The sums are integers, so every kernel, and ../rice_numpy.py, chooses the same.
 *
 * With x for a level, and u, l and d for those above it, to its left and above that, a residual is about
 *
 *   (x - left l) - up (u - left d)  =  (x - up u) - left (l - up d).
 *
 * Each form gives one coefficient by least squares when the other is fixed, so the two take turns. */

/* A sample of every fourth column costs 0.005 bits a value on speech. */
#define SAMPLE_STEP 4
#define MAX_SAMPLE_COLS 32
#define MAX_SAMPLE_VALUES 4096
/* Sampled levels are cut to this many bits and a sign. A lane adds about a quarter of the sample's products at most,
 * which is 2^10 * 2^20, and half of what it can hold. */
#define SAMPLE_BITS 10
/* A third round saves 0.001 bits a value. */
#define FIT_ROUNDS 2

enum {
    HERE,
    ABOVE,
    BEFORE,
    DIAGONAL,
    NEIGHBOURS
};

/* A chunk's levels, column by column. Rows from `rows` up to `stride`, and the value before the first column, can be
 * read, and hold anything. */
typedef struct {
    const uint16_t *levels;
    size_t rows, cols;
    size_t stride; /* a multiple of BLOCK_ROWS */
} level_columns;

/* All ones in the lanes whose row is in [start, stop), when the first lane has row `row`. All are below 2^16. */
INLINE vshort rows_within(size_t row, size_t start, size_t stop) {
    static const uint16_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vshort rows = load_shorts(lanes) + (uint16_t)row;
    return (vshort)(rows >= (uint16_t)start) & (vshort)(rows < (uint16_t)stop);
}

/* Reads a sample of the levels, shifted right by `shift`. Writes the sum of the products of each two neighbours. */
INLINE void sum_products(level_columns from, unsigned shift, double sums[NEIGHBOURS][NEIGHBOURS]) {
    size_t step = MAX(SAMPLE_STEP, divide_up(from.cols, MAX_SAMPLE_COLS));
    size_t rows = MIN(from.rows, MAX_SAMPLE_VALUES / divide_up(from.cols, step));
    vpairs products[NEIGHBOURS][NEIGHBOURS] = {0};
    for (size_t row = 0; row < rows; row += SHORT_LANES) {
        vshort is_there = rows_within(row, 0, rows), has_above = rows_within(row, 1, rows);
        /* The sample ends with the last column, which has one before it if any has. */
        for (size_t col = (from.cols - 1) % step; col < from.cols; col += step) {
            const uint16_t *here = from.levels + col * from.stride + row;
            vshort near[NEIGHBOURS] = {load_shorts(here) & is_there, load_shorts(here - 1) & has_above};
            if (col > 0) {
                near[BEFORE] = load_shorts(here - from.stride) & is_there;
                near[DIAGONAL] = load_shorts(here - from.stride - 1) & has_above;
            }
#pragma GCC unroll 4
            for (int i = 0; i < NEIGHBOURS; i++) {
                near[i] = (vshort)((vshort_signed)near[i] >> shift);
#pragma GCC unroll 4
                for (int j = 0; j <= i; j++) products[i][j] += multiply_pairs(near[i], near[j]);
            }
        }
    }
    for (int i = 0; i < NEIGHBOURS; i++) {
        for (int j = 0; j <= i; j++) {
            int64_t sum = 0;
            for (int lane = 0; lane < SHORT_LANES / 2; lane++) sum += products[i][j][lane];
            sums[i][j] = sums[j][i] = (double)sum;
        }
    }
}

/* The best coefficient for the neighbour `near`, ABOVE or BEFORE, when that of `far`, the other, is `fixed`. */
INLINE double best_coefficient(double sums[NEIGHBOURS][NEIGHBOURS], int near, int far, double fixed) {
    double pull = sums[HERE][near] - fixed * (sums[HERE][DIAGONAL] + sums[far][near] - fixed * sums[far][DIAGONAL]);
    double curve = sums[near][near] - fixed * (2 * sums[near][DIAGONAL] - fixed * sums[DIAGONAL][DIAGONAL]);
    return curve > 0 ? clamp(pull / curve, -1, 1) : 0;
}

/* Sets header->up and header->left. Every level lies in [-reach - 1, reach]. */
FUNCTION void fit_levels(level_columns from, uint32_t reach, rice_header *header) {
    double sums[NEIGHBOURS][NEIGHBOURS];
    sum_products(from, bits_in(reach >> SAMPLE_BITS), sums);
    double up = 0, left = 0;
    for (int round = 0; round < FIT_ROUNDS; round++) {
        up = best_coefficient(sums, ABOVE, BEFORE, left);
        left = best_coefficient(sums, BEFORE, ABOVE, up);
    }
    header->up = (int16_t)(up * MAX_COEFFICIENT);
    header->left = (int16_t)(left * MAX_COEFFICIENT);
}

/* ---- From values to numbers ----
 *
 * It predicts from rounded values, so no step waits for another. The compiler turns the plain loops into vector code.
 */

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
