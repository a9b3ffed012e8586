/* Decodes one two-axis chunk in each vector lane. One stream is a chain of dependent steps, so
 * the speed comes from walking several at once. Written against the operations in lanes.h. */

#define TILE 256 /* values that a lane collects before they are copied out */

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

INLINE vfloat rebuild(lane_decoder *d, vint code, const bool fused) {
    vfloat sum = d->last * d->left, above = d->above[d->col];
    sum = fused ? multiply_add(above, d->up, sum) : sum + above * d->up;
    /* A code times a power of two is exact, so fusing this step changes no bit. */
    vfloat value = multiply_add(to_float(code), d->tick, sum);
    d->above[d->col] = d->last = value;
    if (!LIKELY(++d->col < d->cols)) {
        d->col = 0;
        d->last = (vfloat)splat(0);
    }
    return value;
}

/* Decodes the next `count` values of each lane, at most TILE, into that lane's row of `tile`. */
INLINE void decode_tile(lane_decoder *decoder, float *tile, size_t count, const bool fused) {
    lane_decoder d = *decoder; /* a local copy stays in registers */
    bool in_run = false;
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        vint codes[4];
        if (!LIKELY(!in_run && read_four(&d, codes, false))) {
            if (!read_four(&d, codes, true)) {
                codes[0] = read_one(&d), codes[1] = read_one(&d);
                codes[2] = read_one(&d), codes[3] = read_one(&d);
            }
            in_run = !none((vint)(d.in.width < 3), ~0u);
        }
        vfloat values[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) values[k] = rebuild(&d, codes[k], fused);
        store_transposed(tile + i, TILE + 16, values);
    }
    for (; i < count; i++) {
        vfloat value = rebuild(&d, read_one(&d), fused);
        for (size_t lane = 0; lane < LANES; lane++) tile[lane * (TILE + 16) + i] = value[lane];
    }
    *decoder = d;
}

/* A lane with no work repeats lane 0, so that it never forces a slower step. */
INLINE void mirror_first_lane(lane_decoder *d, size_t lane) {
    d->in.bit[lane] = d->in.bit[0], d->in.width[lane] = d->in.width[0];
    d->in.run[lane] = d->in.run[0], d->in.level[lane] = d->in.level[0];
    d->up[lane] = d->left[lane] = d->tick[lane] = 0;
}

/* The jobs lie in order in one buffer, with LANE_SLACK bytes after the last. They share their
 * columns and arithmetic, and none has more rows than the one before it. */
FUNCTION uint32_t decode_lanes(const decode_job *jobs, size_t count) {
    const uint8_t *bytes = jobs[0].bytes;
    size_t cols = jobs[0].cols, span = (size_t)(jobs[count - 1].bytes - bytes) + jobs[count - 1].size;
    if (span >= (size_t)1 << 27) return 0;
    lane_decoder d = {.bytes = bytes, .last_load = splat((uint32_t)span), .cols = cols};
    for (size_t lane = 0; lane < count; lane++) {
        stream_reader in;
        stream_header header;
        if (!open_stream(&jobs[lane], &in, &header) || header.axes != 2 || in.run) return 0;
        d.in.bit[lane] = (uint32_t)((size_t)(in.bytes - bytes) * 8 + in.bit);
        d.in.width[lane] = in.width, d.in.level[lane] = in.fell - 1;
        d.up[lane] = header.coefficient[0], d.left[lane] = header.coefficient[1];
        d.tick[lane] = header.tick;
    }
    for (size_t lane = count; lane < LANES; lane++) mirror_first_lane(&d, lane);
    void *memory;
    if (!(d.above = allocate_vectors(cols, &memory))) return 0;
    memset(d.above, 0, cols * sizeof(vfloat));

    _Alignas(64) float tile[LANES * (TILE + 16)]; /* the padding spreads rows over the cache's sets */
    uint32_t finished = 0;
    for (size_t done = 0; count;) {
        size_t length = MIN(TILE, jobs[count - 1].rows * cols - done);
        if (jobs[0].fused)
            decode_tile(&d, tile, length, true);
        else
            decode_tile(&d, tile, length, false);
        for (size_t lane = 0; lane < count; lane++)
            deliver(&jobs[lane], tile + lane * (TILE + 16), done, length);
        done += length;
        while (count && jobs[count - 1].rows * cols == done) {
            size_t lane = --count, end = (size_t)(jobs[lane].bytes - bytes) + jobs[lane].size;
            if (!d.failed[lane] && (d.in.bit[lane] + 7) >> 3 == end) finished |= 1u << lane;
            mirror_first_lane(&d, lane);
        }
    }
    free(memory);
    return finished;
}
