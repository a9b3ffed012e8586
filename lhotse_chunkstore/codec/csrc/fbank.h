/* Log-mel features, with one frame in each lane of a vector. A *group* is the frames that share the vectors.
 *
 * 1. The group's samples are transposed, so that vector i holds sample i of every frame.
 * 2. One pass removes the mean, pre-emphasises and applies the window, with the operations of Lhotse in their order.
 * 3. The even and the odd samples are taken as complex points, and go through an FFT of half the size.
 * 4. Each pair of its outputs gives the powers of two frequencies.
 * 5. Each filter sums the powers of its band, and the logarithms are transposed back.
 *
 * Lanes never interact, and no operation is fused. So a frame gets the same bits in any group and at any width. */

typedef float vframes __attribute__((vector_size(sizeof(float) * MIX_LANES)));

typedef struct {
    vframes re, im;
} vcomplex;

/* The frequencies [start, stop), outside which a filter's weights are 0. */
typedef struct {
    size_t start, stop;
} filter_band;

/* The scratch memory of a job, and the tables that all its groups use. `size` stands for the job's fft_size. */
typedef struct {
    vframes *samples; /* size of them, which are also the size / 2 points of the FFT */
    vframes *powers;  /* size / 2 + 1 */
    vframes *logs;    /* one for each filter */
    filter_band *bands;
    size_t *places; /* size / 2: where the FFT leaves each of its outputs */
    float *cosines; /* size + 1: those of the angles 2 pi k / size */
    float *edges;   /* size for each lane: a frame that reaches outside the audio */
} fbank_scratch;

/* The samples that are summed apart before they join a frame's total, which keeps the rounding of its mean small. */
#define SUM_BLOCK 16
/* The weights that one test passes over, in the search for a filter's band. */
#define ZERO_BLOCK 16

/* ---- The tables ---- */

/* Reads ZERO_BLOCK weights, and returns whether all their bits are 0. */
INLINE bool is_zero_block(const float *weights) {
    uint64_t bits = 0;
    for (size_t i = 0; i < ZERO_BLOCK; i += WORD_SIZE / sizeof(float))
        bits |= load_word((const uint8_t *)(weights + i));
    return !bits;
}

/* Reads the `count` weights of a filter. */
INLINE filter_band find_band(const float *weights, size_t count) {
    size_t start = 0, stop = count;
    while (stop - start >= ZERO_BLOCK && is_zero_block(weights + start)) start += ZERO_BLOCK;
    while (stop - start >= ZERO_BLOCK && is_zero_block(weights + stop - ZERO_BLOCK)) stop -= ZERO_BLOCK;
    while (start < stop && weights[start] == 0) start++;
    while (start < stop && weights[stop - 1] == 0) stop--;
    return (filter_band){start, stop};
}

/* Reads the job's filters, and writes the bands, the places and the cosines. */
INLINE void fill_tables(const fbank_job *job, const fbank_scratch *scratch) {
    size_t size = job->fft_size, half = size / 2;
    for (size_t bin = 0; bin < job->bins; bin++) {
        scratch->bands[bin] = find_band(job->filters + bin * (half + 1), half + 1);
    }
    /* An output's place is its number with the bits reversed. */
    scratch->places[0] = 0;
    for (size_t k = 1; k < half; k++) scratch->places[k] = scratch->places[k / 2] / 2 + k % 2 * (half / 2);
    /* The other quarters of the circle mirror the first. A double has bits to spare for what differs between libms. */
    for (size_t k = 0; k <= size / 4; k++) {
        float cosine = k == size / 4 ? 0 : (float)cos(2 * M_PI / (double)size * (double)k);
        scratch->cosines[half - k] = scratch->cosines[half + k] = -cosine;
        scratch->cosines[k] = scratch->cosines[size - k] = cosine;
    }
}

/* Points *scratch at new memory, and returns what the caller must free, or NULL if there is none. */
INLINE void *allocate_scratch(const fbank_job *job, fbank_scratch *scratch) {
    size_t size = job->fft_size, half = size / 2;
    size_t bytes = (size + half + 1 + job->bins) * sizeof(vframes) + job->bins * sizeof(filter_band) +
                   half * sizeof(size_t) + (size + 1 + MIX_LANES * size) * sizeof(float);
    void *memory;
    scratch->samples = allocate_aligned(bytes, &memory);
    if (!memory) return NULL;
    scratch->powers = scratch->samples + size;
    scratch->logs = scratch->powers + half + 1;
    scratch->bands = (filter_band *)(scratch->logs + job->bins);
    scratch->places = (size_t *)(scratch->bands + job->bins);
    scratch->cosines = (float *)(scratch->places + half);
    scratch->edges = scratch->cosines + size + 1;
    return memory;
}

/* ---- Steps 1 and 2 ---- */

/* Returns `count` samples from the start of a frame. If some lie outside the audio, all are written to `edge`. */
INLINE const float *find_frame(const fbank_job *job, size_t frame, size_t count, float *edge) {
    size_t start = frame * job->shift;
    if (start >= job->lead && start - job->lead + count <= job->count) return job->samples + (start - job->lead);
    size_t period = 2 * job->count; /* the audio, and then its mirror image */
    size_t position = (start + period - job->lead % period) % period;
    for (size_t i = 0; i < count; i++) {
        edge[i] = job->samples[position < job->count ? position : period - 1 - position];
        if (++position == period) position = 0;
    }
    return edge;
}

/* Writes the samples of `frames` frames, from frame `first` on. Any lanes that are left repeat the last. */
INLINE void load_group(const fbank_job *job, const fbank_scratch *scratch, size_t first, size_t frames) {
    size_t count = (job->length + 3) & ~(size_t)3; /* whole fours, which is at most fft_size */
    const float *sources[MIX_LANES];
    for (size_t lane = 0; lane < MIX_LANES; lane++) {
        float *edge = scratch->edges + lane * job->fft_size;
        sources[lane] = lane < frames ? find_frame(job, first + lane, count, edge) : sources[frames - 1];
    }
    vframes *samples = scratch->samples;
    for (size_t i = 0; i < count; i += 4) {
#ifdef LANES
        load_transposed(sources, i, samples + i);
#else
        for (size_t k = i; k < i + 4; k++) {
            samples[k] = (vframes){sources[0][k], sources[1][k], sources[2][k], sources[3][k]};
        }
#endif
    }
}

/* Reads `length` samples. */
INLINE vframes mean_of(const vframes *samples, size_t length) {
    vframes total = {0}, rest = {0};
    size_t done = 0;
    for (; done + SUM_BLOCK <= length; done += SUM_BLOCK) {
        vframes sums[4];
        for (size_t k = 0; k < 4; k++) {
            const vframes *four = samples + done + 4 * k;
            sums[k] = (four[0] + four[1]) + (four[2] + four[3]);
        }
        total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    for (; done < length; done++) rest += samples[done];
    return (total + rest) / (float)length;
}

/* Reads the job's `length` samples, and writes fft_size in their place. */
INLINE void apply_window(const fbank_job *job, vframes *samples) {
    const float *window = job->window;
    size_t length = job->length;
    float preemphasis = job->preemphasis;
    vframes mean = job->removes_mean ? mean_of(samples, length) : (vframes){0};
    vframes previous = samples[0] - mean;
#pragma GCC unroll 4
    for (size_t i = 0; i < length; i++) {
        vframes sample = samples[i] - mean;
        samples[i] = (sample - preemphasis * previous) * window[i];
        previous = sample;
    }
    memset(samples + length, 0, (job->fft_size - length) * sizeof *samples);
}

/* ---- Steps 3 and 4 ---- */

INLINE vcomplex complex_sum(vcomplex a, vcomplex b) { return (vcomplex){a.re + b.re, a.im + b.im}; }
INLINE vcomplex complex_difference(vcomplex a, vcomplex b) { return (vcomplex){a.re - b.re, a.im - b.im}; }
INLINE vcomplex complex_product(vcomplex a, vcomplex b) {
    return (vcomplex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

/* exp(-2 pi i k / size) in every lane, for k up to 3 / 4 of the size. Subtracting 0 changes no float, so it is free. */
INLINE vcomplex twiddle(const float *cosines, size_t size, size_t k) {
    return (vcomplex){cosines[k] - (vframes){0}, cosines[k + size / 4] - (vframes){0}};
}

/* Replaces four points, `gap` apart, by their transform's outputs 0, 2, 1 and 3. Unless `twiddles` is NULL, output k
 * is multiplied by twiddles[k - 1]. */
INLINE void butterfly(vcomplex *points, size_t gap, const vcomplex *twiddles) {
    vcomplex even_sum = complex_sum(points[0], points[2 * gap]), even = complex_difference(points[0], points[2 * gap]);
    vcomplex odd_sum = complex_sum(points[gap], points[3 * gap]),
             odd = complex_difference(points[gap], points[3 * gap]);
    vcomplex first = {even.re + odd.im, even.im - odd.re};
    vcomplex second = complex_difference(even_sum, odd_sum);
    vcomplex third = {even.re - odd.im, even.im + odd.re};
    points[0] = complex_sum(even_sum, odd_sum);
    points[gap] = twiddles ? complex_product(second, twiddles[1]) : second;
    points[2 * gap] = twiddles ? complex_product(first, twiddles[0]) : first;
    points[3 * gap] = twiddles ? complex_product(third, twiddles[2]) : third;
}

/* Replaces size / 2 points by their FFT, with each output at its place. A pass splits each span in four. */
INLINE void transform(vcomplex *points, size_t size, const float *cosines) {
    size_t count = size / 2, span = count;
    for (; span >= 4; span /= 4) {
        size_t gap = span / 4, stride = size / span;
        for (size_t start = 0; start < count; start += span) butterfly(points + start, gap, NULL);
        for (size_t offset = 1; offset < gap; offset++) {
            vcomplex twiddles[3];
            for (size_t k = 1; k <= 3; k++) twiddles[k - 1] = twiddle(cosines, size, k * offset * stride);
            for (size_t start = offset; start < count; start += span) butterfly(points + start, gap, twiddles);
        }
    }
    for (size_t start = 0; span == 2 && start < count; start += 2) {
        vcomplex a = points[start], b = points[start + 1];
        points[start] = complex_sum(a, b);
        points[start + 1] = complex_difference(a, b);
    }
}

INLINE vframes squared_magnitude(vcomplex x) { return x.re * x.re + x.im * x.im; }

/* Reads the FFT's outputs, and writes the powers. Returns their sum.
 *
 * Outputs k and -k give twice the transforms of the even and of the odd samples at frequency k. */
INLINE vframes find_powers(const fbank_scratch *scratch, size_t size) {
    const vcomplex *points = (const vcomplex *)scratch->samples;
    const size_t *places = scratch->places;
    size_t half = size / 2;
    vframes *powers = scratch->powers, total = {0};
    for (size_t k = 0; k <= half / 2; k++) {
        vcomplex a = points[places[k]], b = points[places[-k & (half - 1)]];
        vcomplex even = {a.re + b.re, a.im - b.im};
        vcomplex odd = complex_product((vcomplex){a.im + b.im, b.re - a.re}, twiddle(scratch->cosines, size, k));
        vframes low = 0.25f * squared_magnitude(complex_sum(even, odd));
        vframes high = 0.25f * squared_magnitude(complex_difference(even, odd));
        powers[k] = low;
        powers[half - k] = high;
        total += low + high;
    }
    return total;
}

/* ---- Step 5 ---- */

/* Reads the powers, and writes the logs. A frame whose `total` power is not finite gets NaN in every bin, as it does
 * from Lhotse, whose filters multiply every power, if only by 0. */
INLINE void apply_filters(const fbank_job *job, const fbank_scratch *scratch, vframes total) {
    const vframes *powers = scratch->powers;
    vframes *logs = scratch->logs;
    size_t bins = job->bins, frequencies = job->fft_size / 2 + 1;
    for (size_t bin = 0; bin < bins; bin++) {
        const float *weights = job->filters + bin * frequencies;
        filter_band band = scratch->bands[bin];
        vframes energy = total * 0;
        for (size_t k = band.start; k < band.stop; k++) energy += powers[k] * weights[k];
        logs[bin] = energy;
    }
    vmix least = mix_splat(job->least);
    for (size_t bin = 0; bin < bins; bin++) {
        vmix energy = logs[bin];
        vmix log = log_ordinary(mix_choose(energy > least, energy, least), false);
        logs[bin] = mix_choose(energy * 0 == 0, log, mix_splat(NAN)); /* processors differ in the NaN that they make */
    }
}

/* Reads `bins` logs, and writes the first `frames` lanes to `out`, as rows. */
INLINE void store_group(const vframes *logs, size_t bins, size_t frames, float *out) {
    size_t done = 0;
#ifdef LANES
    for (; frames == LANES && done + 4 <= bins; done += 4) store_transposed(out + done, bins, logs + done);
#endif
    for (size_t lane = 0; done < bins && lane < frames; lane++) {
        for (size_t bin = done; bin < bins; bin++) out[lane * bins + bin] = logs[bin][lane];
    }
}

/* lcs_kernel.fbank; kernel.h has the contract. */
FUNCTION lcs_status fbank(const fbank_job *job) {
    fbank_scratch scratch;
    void *memory = allocate_scratch(job, &scratch);
    if (!memory) return LCS_NO_MEMORY;
    fill_tables(job, &scratch);
    for (size_t first = 0; first < job->frames; first += MIX_LANES) {
        size_t frames = MIN(MIX_LANES, job->frames - first);
        load_group(job, &scratch, first, frames);
        apply_window(job, scratch.samples);
        transform((vcomplex *)scratch.samples, job->fft_size, scratch.cosines);
        apply_filters(job, &scratch, find_powers(&scratch, job->fft_size));
        store_group(scratch.logs, job->bins, frames, job->out + first * job->bins);
    }
    free(memory);
    return LCS_OK;
}
