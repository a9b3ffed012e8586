/* Encodes one float32 chunk in each vector lane, to the same bytes as scalar_encode.h.
 * Written against the operations in lanes.h. */

#define WIDTH_SHIFT 24 /* a cell holds a number below 2^22 with its width above it */
#define NUMBER_MASK ((1u << WIDTH_SHIFT) - 1)

/* cells[i] gets value i of every job. A lane with no job repeats the first. */
INLINE void gather_values(const encode_job *jobs, size_t count, size_t values, vint *cells) {
    const float *rows[LANES];
    for (size_t lane = 0; lane < LANES; lane++) rows[lane] = jobs[lane < count ? lane : 0].values;
    size_t i = 0;
    for (; i + 4 <= values; i += 4) {
        vfloat four[4];
        load_transposed(rows, i, four);
        for (size_t k = 0; k < 4; k++) cells[i + k] = (vint)four[k];
    }
    for (; i < values; i++) {
        vfloat one = {0};
        for (size_t lane = 0; lane < LANES; lane++) one[lane] = rows[lane][i];
        cells[i] = (vint)one;
    }
}

INLINE void fit_lanes(const vint *cells, size_t rows, size_t cols, coefficients *fits) {
    vfloat zero = {0}, dd = zero, dl = zero, ll = zero, ed = zero, el = zero;
    for (size_t row = rows > 1; row < rows; row++)
        for (size_t col = cols > 1; col < cols; col++) {
            const vint *cell = cells + row * cols + col;
            vfloat l = col ? (vfloat)cell[-1] : zero;
            vfloat d = (row ? (vfloat)*(cell - cols) : zero) - l, e = (vfloat)*cell - l;
            dd += d * d, dl += d * l, ll += l * l, ed += e * d, el += e * l;
        }
    for (size_t lane = 0; lane < LANES; lane++)
        fits[lane] = fit_coefficients((moments){dd[lane], dl[lane], ll[lane], ed[lane], el[lane]}, rows, cols);
}

/* The forward pass over the widths: none may fall by more than one. */
INLINE vint with_width(vint number, vint *width) {
    *width = signed_maximum(bit_length(number), *width - 1);
    return (number & NUMBER_MASK) | *width << WIDTH_SHIFT;
}

/* Turns the values after the header's cells into numbers with widths. Returns the lanes that
 * need the scalar encoder, because a code is too large or an error may exceed half a tick. */
INLINE vint quantise_lanes(const encode_job *job, const coefficients *fits, vint *cells, vfloat *above) {
    vfloat zero = {0}, up = zero, left = zero, tick = zero + power_of_two(job->tick_power);
    for (size_t lane = 0; lane < LANES; lane++) {
        uint32_t header[HEADER_NUMBERS];
        header_numbers(job, fits[lane], header);
        for (size_t i = 0; i < HEADER_NUMBERS; i++) cells[i][lane] = header[i];
        up[lane] = (float)fits[lane].up / 256, left[lane] = (float)fits[lane].left / 256;
    }
    vint width = splat(0), worst = splat(0), seen = splat(0);
    for (size_t i = 0; i < HEADER_NUMBERS; i++, cells++) *cells = with_width(*cells, &width);

    /* Adding this rounds to whole ticks, and leaves the code in the low bits. */
    vfloat rounder = tick * 12582912.0f;
    size_t rows = job->rows, cols = job->cols;
    memset(above, 0, cols * sizeof(vfloat));
    for (size_t row = 0; row < rows; row++) {
        vfloat last = zero;
        for (size_t col = 0; col < cols; col++, cells++) {
            vfloat value = (vfloat)*cells, predicted = last * left + above[col] * up;
            vfloat rounded = (value - predicted) + rounder;
            above[col] = last = predicted + (rounded - rounder);
            /* Near zero the subtraction can round, so a tie there counts as a miss. */
            vsigned small = (vfloat)((vint)value & INT32_MAX) < tick * 2;
            worst = maximum(worst, ((vint)(last - value) & INT32_MAX) - (vint)small);
            vint code = (vint)rounded - (vint)rounder;
            vint number = code << 1 ^ (vint)((vsigned)code >> 31);
            seen |= number;
            *cells = with_width(number, &width);
        }
    }
    return (vint)(worst > (vint)(tick / 2)) | seen >> 22;
}

/* The backward pass over the widths, which also spells each number. Every four numbers become
 * four words in the lane's row of `spelled`: two pairs' bits, then their lengths. Returns the
 * lanes for which that fails, because of a zero run or a pair of over 32 bits. */
INLINE vint spell_lanes(const vint *cells, size_t count, uint32_t *spelled, size_t stride, vint *first_width) {
    vint width = cells[count - 1] >> WIDTH_SHIFT, next = width, narrowest = width, longest = splat(0);
    size_t left = count;
    for (size_t word = (count + 3) & ~(size_t)3; word; word -= 4) {
        vint bits[2] = {splat(0), splat(0)}, length[2] = {splat(0), splat(0)};
#pragma GCC unroll 4
        for (int k = 3; k >= 0; k--) {
            if (!LIKELY(left)) break;
            vint number = cells[--left] & NUMBER_MASK;
            vint before = left ? signed_maximum(cells[left - 1] >> WIDTH_SHIFT, width - 1) : width;
            vint step = next - width, step_length = lookup(step, 1, 2, 0, 2);
            vint value_length = width - 1 + (maximum(maximum(before, next), width) - width);
            vint value = number & ~shift_left(splat(~0u), value_length);
            vint own = shift_left(value, step_length) | lookup(step, 0, 3, 0, 1);
            bits[k / 2] = shift_left(bits[k / 2], step_length + value_length) | own;
            length[k / 2] += step_length + value_length;
            narrowest = minimum(narrowest, width);
            next = width, width = before;
        }
        longest = maximum(longest, maximum(length[0], length[1]));
        vfloat words[4] = {(vfloat)bits[0], (vfloat)bits[1], (vfloat)length[0], (vfloat)length[1]};
        store_transposed((float *)(spelled + word - 4), stride, words);
    }
    *first_width = width;
    return (vint)(narrowest == 0) | (vint)(longest > 32);
}

INLINE size_t write_spelled(const uint32_t *words, size_t count, uint32_t first_width, uint8_t *bytes) {
    stream_writer out = begin_stream(bytes, first_width);
    for (const uint32_t *end = words + count; words < end; words += 4) {
        if (LIKELY(words[2] + words[3] <= 56)) {
            put_bits(&out, words[0] | (uint64_t)words[1] << words[2], words[2] + words[3]);
        } else {
            put_bits(&out, words[0], words[2]);
            put_bits(&out, words[1], words[3]);
        }
    }
    return end_stream(&out, bytes);
}

/* The jobs are float32, and share their shape and tick. */
FUNCTION uint32_t encode_lanes(encode_job *jobs, size_t count) {
    size_t rows = jobs[0].rows, cols = jobs[0].cols, numbers = HEADER_NUMBERS + rows * cols;
    size_t stride = ((numbers + 31) & ~(size_t)31) + 16; /* spreads rows over the cache's sets */
    void *memory;
    vint *cells = allocate_vectors(numbers + cols + stride + numbers / (4 * LANES) + 1, &memory);
    if (!cells) return 0;
    vfloat *above = (vfloat *)(cells + numbers);
    uint32_t *spelled = (uint32_t *)(above + cols);
    uint8_t *widths = (uint8_t *)(spelled + LANES * stride);

    coefficients fits[LANES];
    gather_values(jobs, count, rows * cols, cells + HEADER_NUMBERS);
    fit_lanes(cells + HEADER_NUMBERS, rows, cols, fits);
    vint first_width, refused = quantise_lanes(&jobs[0], fits, cells, above);
    vint unspelled = spell_lanes(cells, numbers, spelled, stride, &first_width);

    uint32_t finished = 0;
    for (size_t lane = 0; lane < count; lane++) {
        if (refused[lane]) continue;
        uint32_t *words = spelled + lane * stride;
        if (unspelled[lane]) {
            for (size_t i = 0; i < numbers; i++) words[i] = cells[i][lane] & NUMBER_MASK;
            jobs[lane].size = write_numbers(words, numbers, widths, jobs[lane].out);
        } else {
            jobs[lane].size = write_spelled(words, numbers, first_width[lane], jobs[lane].out);
        }
        finished |= 1u << lane;
    }
    free(memory);
    return finished;
}
