/* Encodes any float32 or float64 chunk, one value at a time. Compiled into every kernel. */

#define LARGEST_CODE (1 << 28)

INLINE double value_at(const encode_job *job, size_t i) {
    return job->is_double ? ((const double *)job->values)[i] : ((const float *)job->values)[i];
}

/* Leaves out the first row and column, which have one neighbour and would skew the fit. The
 * vector encoder adds in the same order, so that both write the same bytes. */
FUNCTION moments measure(const encode_job *job) {
    moments m = {0};
    for (size_t row = job->rows > 1; row < job->rows; row++)
        for (size_t col = job->cols > 1; col < job->cols; col++) {
            size_t i = row * job->cols + col;
            float l = col ? (float)value_at(job, i - 1) : 0;
            float d = (row ? (float)value_at(job, i - job->cols) : 0) - l;
            float e = (float)value_at(job, i) - l;
            m.dd += d * d, m.dl += d * l, m.ll += l * l, m.ed += e * d, m.el += e * l;
        }
    return m;
}

/* Predicts from values as the decoder will see them. Fails if one misses by over half a tick. */
FUNCTION bool quantise(const encode_job *job, coefficients fit, float *above, uint32_t *numbers) {
    float tick = power_of_two(job->tick_power), up = (float)fit.up / 256, left = (float)fit.left / 256;
    double per_tick = 1.0 / tick;
    memset(above, 0, job->cols * sizeof(float));
    for (size_t row = 0, i = 0; row < job->rows; row++) {
        float last = 0;
        for (size_t col = 0; col < job->cols; col++, i++) {
            double value = value_at(job, i);
            float predicted = last * left + above[col] * up;
            double residual = job->is_double ? value - predicted : (float)value - predicted;
            double code = __builtin_rint(residual * per_tick);
            if (!(__builtin_fabs(code) < LARGEST_CODE)) return false;
            above[col] = last = predicted + (float)code * tick;
            if (!(__builtin_fabs(last - value) <= tick / 2)) return false;
            numbers[i] = to_unsigned((int32_t)code);
        }
    }
    return true;
}

FUNCTION lcs_status encode_scalar(encode_job *job) {
    size_t count = HEADER_NUMBERS + job->rows * job->cols;
    uint32_t *numbers = malloc((count + job->cols) * sizeof *numbers + count + 1);
    if (!numbers) return LCS_NO_MEMORY;
    float *above = (float *)(numbers + count);
    coefficients fit = fit_coefficients(measure(job), job->rows, job->cols);
    /* Float32 rounding can push a near tie just over the bound. Other coefficients round
     * differently, and with none at all a value is a whole number of ticks. */
    coefficients tries[] = {fit, {fit.up - (fit.up > 0), fit.left}, {fit.up, fit.left - (fit.left > 0)}, {0, 0}};
    job->size = 0;
    for (size_t k = 0; k < sizeof tries / sizeof *tries && !job->size; k++)
        if (quantise(job, tries[k], above, numbers + HEADER_NUMBERS)) {
            header_numbers(job, tries[k], numbers);
            job->size = write_numbers(numbers, count, (uint8_t *)(above + job->cols), job->out);
        }
    free(numbers);
    return LCS_OK;
}
