/* Encodes one float32 chunk in each vector lane, to the same bytes as scalar_encode.h. Written against the operations
 * in lanes.h.
 *
 * The passes share an array of *cells*: a vector for each number of a stream, the header's first. A lane of a cell
 * first holds the bits of a value, and then its number, with the width in the top byte. */

#define WIDTH_SHIFT 24
#define NUMBER_MASK ((1u << WIDTH_SHIFT) - 1)

/* The lanes keep to numbers of this many bits. Their codes are at most 2^21 in magnitude, well within what
 * ROUNDING_TICKS can round, and the numbers within NUMBER_MASK and the range of bit_length. */
#define LANE_NUMBER_BITS 22

/* Clears the sign bit of a float. What is left, as an integer, orders as the magnitudes do, with NaN above them all. */
#define MAGNITUDE_MASK INT32_MAX

/* A *group* is four numbers as a stream holds them, in four 32-bit items. */
enum {
    FIRST_PAIR_BITS = 0,
    SECOND_PAIR_BITS = 1,
    FIRST_PAIR_LENGTH = 2,
    SECOND_PAIR_LENGTH = 3,
};

/* Reads the `values` floats of each of `count` jobs, with no slack, and writes `values` cells: cells[i] gets value i of
 * every job. A lane with no job repeats the first. */
INLINE void gather_values(const encode_job *jobs, size_t count, size_t values, vint *cells) {
    const float *sources[LANES];
    for (size_t lane = 0; lane < LANES; lane++) sources[lane] = jobs[lane < count ? lane : 0].values;
    size_t i = 0;
    for (; i + 4 <= values; i += 4) {
        vfloat four[4];
        load_transposed(sources, i, four);
        for (size_t k = 0; k < 4; k++) cells[i + k] = (vint)four[k];
    }
    for (; i < values; i++) {
        vfloat one = {0};
        for (size_t lane = 0; lane < LANES; lane++) one[lane] = sources[lane][i];
        cells[i] = (vint)one;
    }
}

/* Reads the cells of values for jobs shaped like `job`, and writes each lane's coefficients to `fits`, which has LANES
 * elements. It must add in the same order as `measure`. */
INLINE void fit_lanes(const encode_job *job, const vint *cells, coefficients *fits) {
    size_t rows = job->rows, cols = job->cols;
    vfloat zero = {0};
    MOMENTS(vfloat) all = {0};
    for (size_t row = rows > 1 ? 1 : 0; row < rows; row++) {
        MOMENTS(vfloat) in_row = {0};
        vfloat unrest = zero + least_unrest(job), left = zero;
        for (size_t col = 0; col < cols; col++) {
            const vint *cell = cells + row * cols + col;
            vfloat up = row ? (vfloat)(cell - cols)[0] : zero;
            ADD_VALUE(in_row, unrest, (vfloat)cell[0], up, left);
            left = (vfloat)cell[0];
        }
        vfloat weight = cols >= MIN_WEIGHTED_COLS ? 1 / unrest : zero + 1;
        ADD_ROW(all, in_row, weight);
    }
    for (size_t lane = 0; lane < LANES; lane++) {
        moments sums = {all.gap_gap[lane], all.gap_left[lane], all.left_left[lane], all.change_gap[lane],
                        all.change_left[lane]};
        fits[lane] = fit_coefficients(sums, rows, cols);
    }
}

/* The forward pass over the widths: none may fall by more than one. Returns the cell for `number`, and updates *width
 * from that of the number before to its own. */
INLINE vint with_width(vint number, vint *width) {
    *width = signed_maximum(bit_length(number), *width - 1);
    return (number & NUMBER_MASK) | (*width << WIDTH_SHIFT);
}

/* `cells` has HEADER_NUMBERS unset cells and then rows * cols of values. Overwrites all of them with numbers and their
 * forward widths. Reads LANES elements of `fits`, and only the shape and tick of `job`. `above` is `cols` vectors of
 * scratch.
 *
 * Returns a vector that is not 0 in the lanes that need the scalar encoder, because a code is too large or an error may
 * exceed half a tick. Their cells hold anything. */
INLINE vint quantise_lanes(const encode_job *job, const coefficients *fits, vint *cells, vfloat *above) {
    vfloat zero = {0};
    vfloat up = zero, left = zero;
    vfloat tick = zero + power_of_two(job->tick_power);
    for (size_t lane = 0; lane < LANES; lane++) {
        uint32_t header[HEADER_NUMBERS];
        header_numbers(job, fits[lane], header);
        for (size_t i = 0; i < HEADER_NUMBERS; i++) cells[i][lane] = header[i];
        up[lane] = (float)fits[lane].up / COEFFICIENT_SCALE;
        left[lane] = (float)fits[lane].left / COEFFICIENT_SCALE;
    }
    vint width = splat(0);
    vint worst_error = splat(0); /* the bits of a float */
    vint bits_seen = splat(0);   /* in any number */
    for (size_t i = 0; i < HEADER_NUMBERS; i++) {
        *cells = with_width(*cells, &width);
        cells++;
    }

    vfloat rounder = tick * ROUNDING_TICKS;
    size_t rows = job->rows, cols = job->cols;
    memset(above, 0, cols * sizeof(vfloat));
    for (size_t row = 0; row < rows; row++) {
        vfloat last = zero;
        for (size_t col = 0; col < cols; col++) {
            vfloat value = (vfloat)*cells;
            vfloat predicted = last * left + above[col] * up;
            vfloat rounded = (value - predicted) + rounder;
            last = predicted + (rounded - rounder);
            above[col] = last;

            /* For a value of two ticks or more, an error near half a tick is computed exactly, as the two sides are
             * within a factor of two. Nearer zero the subtraction can round, so a tie there counts as a miss:
             * subtracting the mask raises the error to the next float. */
            vsigned near_zero = (vfloat)((vint)value & MAGNITUDE_MASK) < tick * 2;
            vint error = (vint)(last - value) & MAGNITUDE_MASK;
            worst_error = maximum(worst_error, error - (vint)near_zero);

            vint code = (vint)rounded - (vint)rounder;
            vint number = (code << 1) ^ (vint)((vsigned)code >> 31); /* as in to_unsigned */
            bits_seen |= number;
            *cells = with_width(number, &width);
            cells++;
        }
    }
    return (vint)(worst_error > (vint)(tick / 2)) | (bits_seen >> LANE_NUMBER_BITS);
}

/* Picks by a change of width: 0, 1 or -1, whose low two bits are 3. */
INLINE vint by_change(vint change, uint32_t same, uint32_t narrower, uint32_t wider) {
    return lookup(change, same, wider, 0, narrower);
}

/* The backward pass over the widths, which also packs the numbers into groups. Reads `count` cells from quantise_lanes.
 * `groups` has LANES * stride items, and `stride` is at least `count` rounded up to a multiple of 4. Writes each lane's
 * groups at groups + lane * stride, and its first width to *first_width. It works from the end, so the first group is
 * the one that may be short of numbers.
 *
 * Returns a mask of the lanes whose groups are of no use, because of a zero run or a pair of over LANE_BITS bits. */
INLINE vint pack_lanes(const vint *cells, size_t count, uint32_t *groups, size_t stride, vint *first_width) {
    vint width = cells[count - 1] >> WIDTH_SHIFT;
    vint next_width = width;
    vint narrowest = width;
    vint longest_pair = splat(0);
    size_t i = count;
    for (size_t group_end = (count + 3) & ~(size_t)3; group_end > 0; group_end -= 4) {
        vint bits[2] = {splat(0), splat(0)};
        vint length[2] = {splat(0), splat(0)};
#pragma GCC unroll 4
        for (int k = 3; k >= 0; k--) {
            if (!LIKELY(i > 0)) break;
            i--;
            vint number = cells[i] & NUMBER_MASK;
            vint previous_width = i > 0 ? signed_maximum(cells[i - 1] >> WIDTH_SHIFT, width - 1) : width;
            vint change = next_width - width;
            vint step_length = by_change(change, 1, 2, 2);
            /* The top bit is stored if a neighbour is wider, which it can only be by one. */
            vint stored_length = width - 1 + (maximum(maximum(previous_width, next_width), width) - width);
            vint stored = number & ~shift_left(splat(ALL_ONES), stored_length);
            /* The steps are 0, 1 0 and 1 1, low bit first. */
            vint with_step = shift_left(stored, step_length) | by_change(change, 0, 1, 3);
            int pair = k / 2;
            bits[pair] = shift_left(bits[pair], step_length + stored_length) | with_step;
            length[pair] += step_length + stored_length;
            narrowest = minimum(narrowest, width);
            next_width = width;
            width = previous_width;
        }
        longest_pair = maximum(longest_pair, maximum(length[0], length[1]));
        vfloat group[4] = {
            [FIRST_PAIR_BITS] = (vfloat)bits[0],
            [SECOND_PAIR_BITS] = (vfloat)bits[1],
            [FIRST_PAIR_LENGTH] = (vfloat)length[0],
            [SECOND_PAIR_LENGTH] = (vfloat)length[1],
        };
        store_transposed((float *)(groups + group_end - 4), stride, group);
    }
    *first_width = width;
    return (vint)(narrowest == 0) | (vint)(longest_pair > LANE_BITS);
}

/* Reads one lane's groups for `count` numbers: that many items, rounded up to a multiple of 4. Writes them as a stream
 * to `bytes`, which holds encoded_bound(count - HEADER_NUMBERS) bytes, and returns its size. */
INLINE size_t write_groups(const uint32_t *groups, size_t count, uint32_t first_width, uint8_t *bytes) {
    stream_writer out = begin_stream(bytes, first_width);
    const uint32_t *end = groups + count;
    for (const uint32_t *group = groups; group < end; group += 4) {
        uint32_t length = group[FIRST_PAIR_LENGTH] + group[SECOND_PAIR_LENGTH];
        if (LIKELY(length <= MAX_PUT_BITS)) {
            uint64_t bits = group[FIRST_PAIR_BITS] | ((uint64_t)group[SECOND_PAIR_BITS] << group[FIRST_PAIR_LENGTH]);
            put_bits(&out, bits, length);
        } else {
            put_bits(&out, group[FIRST_PAIR_BITS], group[FIRST_PAIR_LENGTH]);
            put_bits(&out, group[SECOND_PAIR_BITS], group[SECOND_PAIR_LENGTH]);
        }
    }
    return end_stream(&out, bytes);
}

/* lcs_kernel.encode_lanes; kernel.h has the contract. Allocates and frees its own scratch. */
FUNCTION uint32_t encode_lanes(encode_job *jobs, size_t count) {
    size_t rows = jobs[0].rows, cols = jobs[0].cols;
    size_t numbers = HEADER_NUMBERS + rows * cols;
    /* An odd number of cache lines for each lane's groups, which spreads the lanes over the cache's sets. */
    size_t two_lines = 2 * ITEMS_PER_LINE;
    size_t stride = ((numbers + two_lines - 1) & ~(two_lines - 1)) + ITEMS_PER_LINE;
    /* One allocation: the cells, a row for quantise_lanes, the groups, and numbers + 1 bytes for write_numbers. */
    void *memory;
    vint *cells = allocate_aligned((numbers + cols + stride + numbers / sizeof(vint) + 1) * sizeof(vint), &memory);
    if (!cells) return 0;
    vfloat *above = (vfloat *)(cells + numbers);
    uint32_t *groups = (uint32_t *)(above + cols);
    uint8_t *widths = (uint8_t *)(groups + LANES * stride);

    coefficients fits[LANES];
    gather_values(jobs, count, rows * cols, cells + HEADER_NUMBERS);
    fit_lanes(&jobs[0], cells + HEADER_NUMBERS, fits);
    vint first_width;
    vint refused = quantise_lanes(&jobs[0], fits, cells, above);
    vint not_packed = pack_lanes(cells, numbers, groups, stride, &first_width);

    uint32_t finished = 0;
    for (size_t lane = 0; lane < count; lane++) {
        if (refused[lane]) continue;
        uint32_t *items = groups + lane * stride;
        if (not_packed[lane]) {
            /* The lane's numbers are sound, so they replace its groups and go to the scalar writer. */
            for (size_t i = 0; i < numbers; i++) items[i] = cells[i][lane] & NUMBER_MASK;
            jobs[lane].size = write_numbers(items, numbers, widths, jobs[lane].out);
        } else {
            jobs[lane].size = write_groups(items, numbers, first_width[lane], jobs[lane].out);
        }
        finished |= 1u << lane;
    }
    free(memory);
    return finished;
}
