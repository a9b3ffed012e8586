/* Encodes any float32 or float64 chunk, one value at a time. Compiled into every kernel. */

/* Reads value `i` of the job, below rows * cols. */
INLINE double value_at(const encode_job *job, size_t i) {
    return job->is_double ? ((const double *)job->values)[i] : ((const float *)job->values)[i];
}

/* Reads the job's values, and returns their sums for fit.h. The first row has nothing above it and would skew the fit,
 * so it is left out unless it is the only one. fit_lanes adds in the same order, so that both encoders write the same
 * bytes. */
FUNCTION moments measure(const encode_job *job) {
    moments sums = {0};
    for (size_t row = job->rows > 1 ? 1 : 0; row < job->rows; row++) {
        moments in_row = {0};
        float unrest = least_unrest(job);
        for (size_t col = 0; col < job->cols; col++) {
            size_t i = row * job->cols + col;
            float left = col ? (float)value_at(job, i - 1) : 0;
            float up = row ? (float)value_at(job, i - job->cols) : 0;
            ADD_VALUE(in_row, unrest, (float)value_at(job, i), up, left);
        }
        float weight = job->cols >= MIN_WEIGHTED_COLS ? 1 / unrest : 1;
        ADD_ROW(sums, in_row, weight);
    }
    return sums;
}

/* Reads the job's values, and writes their folded codes to `numbers`, which has rows * cols elements. It predicts from
 * values as the decoder will see them, and `above` is `cols` floats of scratch for those. Returns false if a code
 * reaches CODE_LIMIT or a value misses by over half a tick, and `numbers` is then partly written. */
FUNCTION bool quantise(const encode_job *job, coefficients fit, float *above, uint32_t *numbers) {
    float tick = power_of_two(job->tick_power);
    float up = (float)fit.up / COEFFICIENT_SCALE;
    float left = (float)fit.left / COEFFICIENT_SCALE;
    double per_tick = 1.0 / tick;
    memset(above, 0, job->cols * sizeof(float));
    size_t i = 0;
    for (size_t row = 0; row < job->rows; row++) {
        float last = 0;
        for (size_t col = 0; col < job->cols; col++) {
            double value = value_at(job, i);
            float predicted = last * left + above[col] * up;
            /* A float32 value is subtracted in float32, as it is in the lanes. */
            double residual = job->is_double ? value - predicted : (float)value - predicted;
            double code = __builtin_rint(residual * per_tick);
            /* The comparisons are negated so that NaN fails them. */
            if (!(__builtin_fabs(code) < CODE_LIMIT)) return false;
            last = predicted + (float)code * tick;
            above[col] = last;
            if (!(__builtin_fabs(last - value) <= tick / 2)) return false;
            numbers[i] = to_unsigned((int32_t)code);
            i++;
        }
    }
    return true;
}

/* lcs_kernel.encode; kernel.h has the contract. Allocates and frees its own scratch. */
FUNCTION lcs_status encode_scalar(encode_job *job) {
    size_t count = HEADER_NUMBERS + job->rows * job->cols;
    /* One allocation: the numbers, a row of floats for quantise, and count + 1 bytes for write_numbers. */
    uint32_t *numbers = malloc((count + job->cols) * sizeof *numbers + count + 1);
    if (!numbers) return LCS_NO_MEMORY;
    float *above = (float *)(numbers + count);
    coefficients fit = fit_coefficients(measure(job), job->rows, job->cols);
    /* Float32 rounding can push a near tie just over the bound. Other coefficients round differently, and with none at
     * all a value is a whole number of ticks. Only a positive one is lowered, so their magnitudes' sum cannot grow. */
    coefficients tries[] = {
        fit,
        {fit.up - (fit.up > 0), fit.left},
        {fit.up, fit.left - (fit.left > 0)},
        {0, 0},
    };
    job->size = 0;
    for (size_t k = 0; k < sizeof tries / sizeof *tries && job->size == 0; k++) {
        if (quantise(job, tries[k], above, numbers + HEADER_NUMBERS)) {
            header_numbers(job, tries[k], numbers);
            uint8_t *widths = (uint8_t *)(above + job->cols);
            job->size = write_numbers(numbers, count, widths, job->out);
        }
    }
    free(numbers);
    return LCS_OK;
}
