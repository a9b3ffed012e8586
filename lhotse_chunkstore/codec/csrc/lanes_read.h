/* Reads one lilcom stream in each vector lane. One stream is a chain of dependent steps, so the
 * speed comes from walking several at once. Written against the operations in lanes.h. */

#define TILE 256 /* values that a lane collects before they are copied out */
#define TILE_STRIDE (TILE + 16) /* the padding spreads rows over the cache's sets */

/* A stream_reader for each lane. */
typedef struct {
    vint bit, width, run;
    vint level; /* all ones unless the number before was wider */
} lane_readers;

typedef struct {
    lane_readers in;
    vint failed;
    vint last_load; /* no load starts after this byte, whatever the streams say */
    vfloat up, left, tick, last;
    const uint8_t *bytes;
    vfloat *above; /* the row before, a vector a column */
    size_t col, cols;
} lane_decoder;

/* Takes one number off `bits` in each lane, and adds its length to `used`. */
INLINE vint take_numbers(lane_readers *in, vint *bits, vint *used, const bool with_runs) {
    vint step_length = lookup(*bits, 1, 2, 1, 2);
    vint implied = lookup(*bits, ~0u, ~0u, ~0u, 0) & in->level; /* -1 where the top bit is left out */
    vint length = in->width + implied;
    vint value = shift_right(*bits, step_length), rest = shift_right(value, length);
    vint number = value - shift_left(rest + implied, length);
    vint width = in->width + lookup(*bits, 0, ~0u, 0, 1);
    in->level = lookup(*bits, ~0u, 0, ~0u, ~0u);
    length += step_length;
    if (with_runs) {
        vint zero = (vint)(in->width == 0), starts = zero & (vint)(in->run == 0);
        vint marked = *bits | 1 << 20; /* a longer prefix overflows `used`, which callers check */
        vint power = marked & -marked, z = bit_length(power) - 1;
        vint run = power + (shift_right(*bits, z + 1) & (power - 1));
        in->run += (run & starts) + zero;
        in->level |= zero;
        length = blend(zero, (z + z + 1) & starts, length);
        width = blend(zero, (vint)(in->run == 0) & 1, width);
        number &= ~zero;
        rest = shift_right(*bits, length);
    }
    in->width = width;
    *bits = rest;
    *used += length;
    return (number >> 1) ^ lookup(number, 0, ~0u, 0, ~0u);
}

/* The next 57 bits or more of each lane. */
INLINE void peek_lanes(const lane_decoder *d, vint bit, vint *low, vint *high) {
    load_words(d->bytes, minimum(bit >> 3, d->last_load), low, high);
    *low = funnel(*low, *high, bit & 7);
    *high = shift_right(*high, bit & 7);
}

/* Reads four numbers a lane from one load. Fails, changing nothing, if they do not fit it, or if
 * a lane meets a run that it was not told to expect. */
INLINE bool read_four(lane_decoder *d, vint *codes, const bool with_runs) {
    lane_readers in = d->in;
    vint low, high, first = splat(0), second = splat(0), narrowest = in.width;
    peek_lanes(d, in.bit, &low, &high);
    vint bits = low;
    codes[0] = take_numbers(&in, &bits, &first, with_runs);
    narrowest = minimum(narrowest, in.width);
    codes[1] = take_numbers(&in, &bits, &first, with_runs);
    narrowest = minimum(narrowest, in.width);
    bits = funnel(low, high, first);
    codes[2] = take_numbers(&in, &bits, &second, with_runs);
    narrowest = minimum(narrowest, in.width);
    codes[3] = take_numbers(&in, &bits, &second, with_runs);
    vint used = first + second, over = first | second | (used + 6) >> 1;
    if (!with_runs) over |= narrowest - 1;
    if (!LIKELY(none(over, ~31u))) return false;
    in.bit += used;
    d->in = in;
    return true;
}

INLINE vint read_one(lane_decoder *d) {
    vint bits, high, used = splat(0);
    peek_lanes(d, d->in.bit, &bits, &high);
    vint code = take_numbers(&d->in, &bits, &used, true);
    d->failed |= (vint)(used > 32);
    d->in.bit += used;
    return code;
}

/* Takes the cheapest step that works. `near_run` remembers that the cheapest is unlikely to. */
INLINE void read_any_four(lane_decoder *d, vint *codes, bool *near_run) {
    if (LIKELY(!*near_run && read_four(d, codes, false))) return;
    if (!read_four(d, codes, true)) {
        codes[0] = read_one(d), codes[1] = read_one(d);
        codes[2] = read_one(d), codes[3] = read_one(d);
    }
    *near_run = !none((vint)(d->in.width < 3), ~0u);
}

/* Reads `count` whole segments of one stream, one in each lane. The table is only a hint: unless
 * every lane ends in the state that the next began in, this fails and leaves `in` as it was. */
FUNCTION bool read_segments(stream_reader *in, const uint8_t *table, size_t count, int32_t *out) {
    size_t origin = (size_t)(in->bit >> 3);
    if (origin > in->size || in->run >= IN_RUN) return false;
    _Alignas(64) uint32_t bit[2 * LANES], width[2 * LANES], run[2 * LANES], level[2 * LANES];
    stream_reader at = *in;
    for (size_t lane = 0; lane <= LANES; lane++) {
        if (lane && lane <= count) resume(&at, restart_at(table, lane - 1));
        bit[lane] = (uint32_t)(at.bit - 8 * origin), width[lane] = at.width;
        run[lane] = (uint32_t)at.run, level[lane] = at.fell - 1;
    }
    if (at.bit > (uint64_t)in->size * 8) return false;
    lane_decoder d = {.bytes = in->bytes + origin, .last_load = splat((uint32_t)MIN(in->size - origin, 1 << 24))};
    vint busy = splat(0);
    for (size_t lane = 0; lane < count; lane++) busy[lane] = ~0u;
#define START(field) blend(busy, *(vint *)field, splat(field[0]))
    d.in = (lane_readers){START(bit), START(width), START(run), START(level)};
#undef START

    _Alignas(64) float tile[LANES * TILE_STRIDE];
    bool near_run = false;
    for (size_t done = 0; done < SEGMENT; done += TILE) {
        for (size_t i = 0; i < TILE; i += 4) {
            vint codes[4];
            read_any_four(&d, codes, &near_run);
            vfloat words[4] = {(vfloat)codes[0], (vfloat)codes[1], (vfloat)codes[2], (vfloat)codes[3]};
            store_transposed(tile + i, TILE_STRIDE, words);
        }
        for (size_t lane = 0; lane < count; lane++)
            memcpy(out + lane * SEGMENT + done, tile + lane * TILE_STRIDE, TILE * sizeof(float));
    }
    lane_readers next;
    memcpy(&next.bit, bit + 1, sizeof(vint)), memcpy(&next.width, width + 1, sizeof(vint));
    memcpy(&next.run, run + 1, sizeof(vint)), memcpy(&next.level, level + 1, sizeof(vint));
    vint astray = (d.in.bit ^ next.bit) | (d.in.width ^ next.width) | (d.in.run ^ next.run) | (d.in.level ^ next.level);
    if (!none((astray | d.failed) & busy, ~0u)) return false;
    *in = at;
    return true;
}
