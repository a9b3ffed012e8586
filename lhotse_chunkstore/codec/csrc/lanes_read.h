/* Reads one stream in each vector lane. Each number of a stream waits for the one before it, so the speed comes from
 * walking several streams at once. Written against the operations in lanes.h. */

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

/* The readers, and what lanes_decode.h needs to turn their codes into values. */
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
