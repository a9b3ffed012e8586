/* Decodes one two-axis chunk in each vector lane. Written against the operations in lanes.h. */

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
    bool near_run = false;
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        vint codes[4];
        read_any_four(&d, codes, &near_run);
        vfloat values[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) values[k] = rebuild(&d, codes[k], fused);
        store_transposed(tile + i, TILE_STRIDE, values);
    }
    for (; i < count; i++) {
        vfloat value = rebuild(&d, read_one(&d), fused);
        for (size_t lane = 0; lane < LANES; lane++) tile[lane * TILE_STRIDE + i] = value[lane];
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

    _Alignas(64) float tile[LANES * TILE_STRIDE];
    uint32_t finished = 0;
    for (size_t done = 0; count;) {
        size_t length = MIN(TILE, jobs[count - 1].rows * cols - done);
        if (jobs[0].fused)
            decode_tile(&d, tile, length, true);
        else
            decode_tile(&d, tile, length, false);
        for (size_t lane = 0; lane < count; lane++)
            deliver(&jobs[lane], tile + lane * TILE_STRIDE, done, length);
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
