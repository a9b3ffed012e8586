/* Lilcom in vectors, with one chunk in each lane. Written against the operations in lanes.h. */

/* ---- Reading one stream in each lane ----
 *
 * Each number of a stream waits for the one before it, so the speed comes from walking several streams at once. */

/* A tile collects this many values for each lane before they are copied out. With 16 lanes it takes 17 KiB of stack. */
#define TILE_VALUES 256
_Static_assert(TILE_VALUES % 4 == 0 && SEGMENT_CODES % TILE_VALUES == 0, "a segment is whole tiles, read in fours");
/* From one lane's values in a tile to the next lane's. The extra line spreads the lanes over the cache's sets. */
#define TILE_STRIDE (TILE_VALUES + ITEMS_PER_LINE)

/* Stands in for the one bit that ends the exponent of a zero run, if none comes sooner. An exponent of 20 takes 41
 * bits, which the callers refuse as more than a lane holds, and 2^20 is within the range of bit_length. */
#define EXPONENT_STOP (1 << 20)

/* Below this width the next four numbers may well meet a zero run. Only speed depends on it. */
#define NEAR_ZERO_WIDTH 3

/* Caps the last offset that read_segments loads from, so that it fits a lane. No segment gets that far: the table can
 * put one at most MAX_LANES * 2^16 bits ahead. */
#define MAX_SEGMENT_OFFSET (1 << 24)

/* A stream_reader for each lane. */
typedef struct {
    vint bit, width, zeros_left;
    vint not_fallen; /* a mask, set unless the number before was wider: a stream_reader's `fell` - 1 */
} lane_readers;

/* The readers, and what the decoder needs to turn their codes into values. */
typedef struct {
    lane_readers in;
    vint failed;    /* a mask of the lanes that met a number too long for them */
    vint last_load; /* no load starts after this offset, whatever the streams say */
    vfloat up, left, tick;
    vfloat last;          /* the value before, or 0 at the start of a row */
    const uint8_t *bytes; /* last_load + LANE_SLACK bytes, from which `in` counts its bits */
    vfloat *above;        /* `cols` vectors: the latest value in each column */
    size_t col, cols;
} lane_decoder;

/* Picks by the step at the start of `bits`. If its first bit is 0 the width stays the same, whatever the second is. */
INLINE vint by_step(vint bits, uint32_t same, uint32_t narrower, uint32_t wider) {
    return lookup(bits, same, narrower, same, wider);
}

/* Takes one number off *bits in each lane, and returns it unfolded. Adds its length to *used, and advances all of `in`
 * but in->bit. Reads none of the streams' bytes. A lane gets garbage if *used comes to more than the bits that it had,
 * or if its width is 0 without `with_zero_runs`. The callers check both. */
INLINE vint take_numbers(lane_readers *in, vint *bits, vint *used, const bool with_zero_runs) {
    vint step_length = by_step(*bits, 1, 2, 2);
    vint implied = by_step(*bits, ALL_ONES, ALL_ONES, 0) & in->not_fallen; /* -1 where the top bit is left out */
    vint length = in->width + implied;
    vint after_step = shift_right(*bits, step_length);
    vint rest = shift_right(after_step, length);
    /* Subtracting `rest` leaves the stored bits, and subtracting -1 above them sets an implied top bit. */
    vint number = after_step - shift_left(rest + implied, length);
    vint width = in->width + by_step(*bits, 0, -1u, 1);
    in->not_fallen = by_step(*bits, ALL_ONES, 0, ALL_ONES);
    length += step_length;
    if (with_zero_runs) {
        vint is_zero = (vint)(in->width == 0);
        vint starts = is_zero & (vint)(in->zeros_left == 0);
        /* As in start_zero_run. The lowest bit that is set is 2^exponent. */
        vint stopped = *bits | EXPONENT_STOP;
        vint power = stopped & -stopped;
        vint exponent = bit_length(power) - 1;
        vint zeros = power + (shift_right(*bits, exponent + 1) & (power - 1));
        in->zeros_left += (zeros & starts) + is_zero; /* the mask is -1, which counts off this zero */
        in->not_fallen |= is_zero;
        length = blend(is_zero, (exponent + exponent + 1) & starts, length);
        width = blend(is_zero, (vint)(in->zeros_left == 0) & 1, width);
        number &= ~is_zero;
        rest = shift_right(*bits, length);
    }
    in->width = width;
    *bits = rest;
    *used += length;
    return (number >> 1) ^ lookup(number, 0, ALL_ONES, 0, ALL_ONES); /* as in to_signed */
}

/* Writes the PEEK_BITS bits or more from `bit` on, in each lane, to *low and *high. Reads a word per lane, always
 * within decoder->bytes: a lane that has passed last_load reads there instead. */
INLINE void peek_lanes(const lane_decoder *decoder, vint bit, vint *low, vint *high) {
    load_words(decoder->bytes, minimum(bit >> 3, decoder->last_load), low, high);
    *low = funnel(*low, *high, bit & 7);
    *high = shift_right(*high, bit & 7);
}

/* Reads four codes per lane with one peek_lanes, writes them to the 4 vectors of `codes`, and advances decoder->in.
 * Returns false if they do not fit that load, or if a lane meets a zero run without `with_zero_runs`. The decoder is
 * then unchanged, and `codes` holds anything. */
INLINE bool read_four(lane_decoder *decoder, vint *codes, const bool with_zero_runs) {
    lane_readers in = decoder->in;
    vint low, high;
    vint first_pair = splat(0), second_pair = splat(0); /* their lengths */
    vint narrowest = in.width;
    peek_lanes(decoder, in.bit, &low, &high);
    vint bits = low;
    codes[0] = take_numbers(&in, &bits, &first_pair, with_zero_runs);
    narrowest = minimum(narrowest, in.width);
    codes[1] = take_numbers(&in, &bits, &first_pair, with_zero_runs);
    narrowest = minimum(narrowest, in.width);
    bits = funnel(low, high, first_pair);
    codes[2] = take_numbers(&in, &bits, &second_pair, with_zero_runs);
    narrowest = minimum(narrowest, in.width);
    codes[3] = take_numbers(&in, &bits, &second_pair, with_zero_runs);
    vint used = first_pair + second_pair;

    /* Each condition is put as a term that must be below LANE_BITS, so that one test covers them all. The third term is
     * so when used <= PEEK_BITS, and the fourth wraps around for a width of 0. */
    vint terms = first_pair | second_pair | ((used + (2 * LANE_BITS - 1 - PEEK_BITS)) >> 1);
    if (!with_zero_runs) terms |= narrowest - 1;
    if (!LIKELY(none(terms, ~(LANE_BITS - 1u)))) return false;
    in.bit += used;
    decoder->in = in;
    return true;
}

/* Reads one code per lane with one peek_lanes, and advances decoder->in. A lane whose number takes over LANE_BITS bits
 * is marked in decoder->failed, and gives garbage from then on. */
INLINE vint read_one(lane_decoder *decoder) {
    vint bits, high;
    vint used = splat(0);
    peek_lanes(decoder, decoder->in.bit, &bits, &high);
    vint code = take_numbers(&decoder->in, &bits, &used, true);
    decoder->failed |= (vint)(used > LANE_BITS);
    decoder->in.bit += used;
    return code;
}

/* Reads four codes per lane into the 4 vectors of `codes`, in the cheapest way that works, and fails as read_one does.
 * *near_zero_run starts as false, and remembers between calls that the cheapest way is unlikely to work. */
INLINE void read_any_four(lane_decoder *decoder, vint *codes, bool *near_zero_run) {
    if (LIKELY(!*near_zero_run && read_four(decoder, codes, false))) return;
    if (!read_four(decoder, codes, true)) {
        codes[0] = read_one(decoder);
        codes[1] = read_one(decoder);
        codes[2] = read_one(decoder);
        codes[3] = read_one(decoder);
    }
    *near_zero_run = !none((vint)(decoder->in.width < NEAR_ZERO_WIDTH), ALL_ONES);
}

/* Reads LANES elements of `states`, which is aligned as a vector. A lane that is not in the mask `busy` gets the first
 * element, so that it repeats lane 0 and never forces a slower read. */
INLINE vint starting_state(const uint32_t *states, vint busy) {
    return blend(busy, *(const vint *)states, splat(states[0]));
}

/* Reads `count` whole segments of one stream, at most LANES, one in each lane. `in` is at the start of the first, and
 * LANE_SLACK bytes must be readable after its stream. Reads the segments' `count` entries at `table`, writes
 * count * SEGMENT_CODES codes to `out`, and advances `in`.
 *
 * The table is only a hint. Unless every lane ends in the state that the next began in, this returns false. `in` is
 * then unchanged, and `out` holds anything. */
FUNCTION bool read_segments(stream_reader *in, const uint8_t *table, size_t count, int32_t *out) {
    size_t origin = (size_t)(in->bit / 8);
    /* An entry cannot count so many zeros. */
    if (origin > in->size || in->zeros_left >= IN_ZERO_RUN) return false;

    /* Element k is the state in which lane k starts, and lane k - 1 must end. LANES + 1 of them are used, and the size
     * is that rounded up to whole vectors. */
    _Alignas(CACHE_LINE) uint32_t bit[2 * LANES], width[2 * LANES], zeros_left[2 * LANES], not_fallen[2 * LANES];
    stream_reader ahead = *in;
    for (size_t lane = 0; lane <= LANES; lane++) {
        if (lane > 0 && lane <= count) resume(&ahead, restart_at(table, lane - 1));
        bit[lane] = (uint32_t)(ahead.bit - 8 * origin);
        width[lane] = ahead.width;
        zeros_left[lane] = (uint32_t)ahead.zeros_left;
        not_fallen[lane] = ahead.fell - 1;
    }
    if (ahead.bit > (uint64_t)in->size * 8) return false;
    lane_decoder decoder = {
        .bytes = in->bytes + origin,
        .last_load = splat((uint32_t)MIN(in->size - origin, MAX_SEGMENT_OFFSET)),
    };
    vint busy = splat(0);
    for (size_t lane = 0; lane < count; lane++) busy[lane] = ALL_ONES;
    decoder.in = (lane_readers){
        starting_state(bit, busy),
        starting_state(width, busy),
        starting_state(zeros_left, busy),
        starting_state(not_fallen, busy),
    };

    /* The codes pass through the tile as the bits of floats. */
    _Alignas(CACHE_LINE) float tile[LANES * TILE_STRIDE];
    bool near_zero_run = false;
    for (size_t done = 0; done < SEGMENT_CODES; done += TILE_VALUES) {
        for (size_t i = 0; i < TILE_VALUES; i += 4) {
            vint codes[4];
            read_any_four(&decoder, codes, &near_zero_run);
            vfloat four[4] = {(vfloat)codes[0], (vfloat)codes[1], (vfloat)codes[2], (vfloat)codes[3]};
            store_transposed(tile + i, TILE_STRIDE, four);
        }
        for (size_t lane = 0; lane < count; lane++) {
            memcpy(out + lane * SEGMENT_CODES + done, tile + lane * TILE_STRIDE, TILE_VALUES * sizeof(float));
        }
    }

    lane_readers expected;
    memcpy(&expected.bit, bit + 1, sizeof(vint));
    memcpy(&expected.width, width + 1, sizeof(vint));
    memcpy(&expected.zeros_left, zeros_left + 1, sizeof(vint));
    memcpy(&expected.not_fallen, not_fallen + 1, sizeof(vint));
    vint differences = decoder.in.bit ^ expected.bit;
    differences |= decoder.in.width ^ expected.width;
    differences |= decoder.in.zeros_left ^ expected.zeros_left;
    differences |= decoder.in.not_fallen ^ expected.not_fallen;
    if (!none((differences | decoder.failed) & busy, ALL_ONES)) return false;
    *in = ahead;
    return true;
}

/* ---- Decoding one two-axis stream in each lane ---- */

/* The streams of one call span fewer bytes than this, so a lane starts below bit 2^30. Unless it fails, it advances by
 * at most LANE_BITS * MAX_LANE_VALUES = 2^24 bits, so its position fits in 32. */
#define MAX_LANE_SPAN ((size_t)1 << 27)

/* Turns the next code of each lane into its value. Reads and overwrites decoder->above[decoder->col], and moves to the
 * next column. */
INLINE vfloat rebuild(lane_decoder *decoder, vint code, const bool fused) {
    vfloat sum = decoder->last * decoder->left;
    vfloat above = decoder->above[decoder->col];
    sum = fused ? multiply_add(above, decoder->up, sum) : sum + above * decoder->up;
    /* A code times a power of two is exact, so fusing this addition changes no bit. */
    vfloat value = multiply_add(to_float(code), decoder->tick, sum);
    decoder->last = value;
    decoder->above[decoder->col] = value;
    decoder->col++;
    if (!LIKELY(decoder->col < decoder->cols)) {
        decoder->col = 0;
        decoder->last = (vfloat)splat(0);
    }
    return value;
}

/* Decodes the next `count` values of every lane, at most TILE_VALUES, and advances the decoder. `tile` holds
 * LANES * TILE_STRIDE floats, and a lane's values go to tile + lane * TILE_STRIDE. Fails as read_one does. */
INLINE void decode_tile(lane_decoder *decoder, float *tile, size_t count, const bool fused) {
    lane_decoder local = *decoder; /* a local copy stays in registers */
    bool near_zero_run = false;
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        vint codes[4];
        read_any_four(&local, codes, &near_zero_run);
        vfloat values[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) values[k] = rebuild(&local, codes[k], fused);
        store_transposed(tile + i, TILE_STRIDE, values);
    }
    for (; i < count; i++) {
        vfloat value = rebuild(&local, read_one(&local), fused);
        for (size_t lane = 0; lane < LANES; lane++) tile[lane * TILE_STRIDE + i] = value[lane];
    }
    *decoder = local;
}

/* Makes a lane with no work read what lane 0 reads, so that it never forces a slower read. Touches no buffer. */
INLINE void mirror_first_lane(lane_decoder *decoder, size_t lane) {
    decoder->in.bit[lane] = decoder->in.bit[0];
    decoder->in.width[lane] = decoder->in.width[0];
    decoder->in.zeros_left[lane] = decoder->in.zeros_left[0];
    decoder->in.not_fallen[lane] = decoder->in.not_fallen[0];
    decoder->tick[lane] = 0;
    decoder->left[lane] = 0;
    decoder->up[lane] = 0;
}

/* lcs_kernel.decode_lanes; kernel.h has the contract. Allocates and frees its own scratch. */
FUNCTION uint32_t decode_lanes(const decode_job *jobs, size_t count) {
    const uint8_t *bytes = jobs[0].bytes;
    size_t cols = jobs[0].cols;
    size_t span = (size_t)(jobs[count - 1].bytes - bytes) + jobs[count - 1].size;
    if (span >= MAX_LANE_SPAN) return 0;
    lane_decoder decoder = {.bytes = bytes, .last_load = splat((uint32_t)span), .cols = cols};
    for (size_t lane = 0; lane < count; lane++) {
        stream_reader in;
        stream_header header;
        if (!open_stream(&jobs[lane], &in, &header) || header.axes != 2 || in.zeros_left) return 0;
        decoder.in.bit[lane] = (uint32_t)((size_t)(in.bytes - bytes) * 8 + in.bit);
        decoder.in.width[lane] = in.width;
        decoder.in.not_fallen[lane] = in.fell - 1;
        decoder.up[lane] = header.coefficient[0];
        decoder.left[lane] = header.coefficient[1];
        decoder.tick[lane] = header.tick;
    }
    for (size_t lane = count; lane < LANES; lane++) mirror_first_lane(&decoder, lane);
    void *memory;
    decoder.above = allocate_aligned(cols * sizeof(vint), &memory);
    if (!decoder.above) return 0;
    memset(decoder.above, 0, cols * sizeof(vfloat));

    _Alignas(CACHE_LINE) float tile[LANES * TILE_STRIDE];
    uint32_t finished = 0;
    size_t done = 0; /* values in each lane */
    /* From here on, `count` is the jobs that have values left. The last of them is the shortest. */
    while (count > 0) {
        size_t length = MIN(TILE_VALUES, jobs[count - 1].rows * cols - done);
        /* Two calls, so that each arithmetic gets a loop of its own. */
        if (jobs[0].fused) {
            decode_tile(&decoder, tile, length, true);
        } else {
            decode_tile(&decoder, tile, length, false);
        }
        for (size_t lane = 0; lane < count; lane++) deliver(&jobs[lane], tile + lane * TILE_STRIDE, done, length);
        done += length;
        while (count > 0 && jobs[count - 1].rows * cols == done) {
            count--;
            size_t lane = count;
            /* As in at_end, a stream must end with its last value. */
            size_t end = (size_t)(jobs[lane].bytes - bytes) + jobs[lane].size;
            if (!decoder.failed[lane] && (decoder.in.bit[lane] + 7) / 8 == end) finished |= 1u << lane;
            mirror_first_lane(&decoder, lane);
        }
    }
    free(memory);
    return finished;
}

/* ---- Encoding one float32 chunk in each lane ----
 *
 * The bytes are the same as from lilcom_scalar.h.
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
            /* The lane's numbers are right, so they replace its groups and go to the scalar writer. */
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
