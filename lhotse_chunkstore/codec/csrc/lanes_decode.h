/* Decodes one two-axis stream in each vector lane. Written against the operations in lanes.h. */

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
