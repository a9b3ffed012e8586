/* The reference for lilcom: it decodes any stream, and encodes any float32 or float64 chunk, one value at a time.
 * Compiled into every kernel. */

/* ---- Decoding ---- */

/* A value waits for the one before it, so this many rows are rebuilt at once, each a column behind the row above. Only
 * speed depends on it. The pragmas in rebuild_rows spell it out. */
#define SKEWED_ROWS 8

/* How many codes decode_any_axes reads at a time, into an array on the stack. Only speed depends on it. */
#define CODE_BATCH 256

/* sum + value * coefficient, rounded once if `fused` and otherwise twice. */
INLINE float add_prediction(float sum, float value, float coefficient, bool fused) {
    return fused ? __builtin_fmaf(value, coefficient, sum) : sum + value * coefficient;
}

/* For rebuild_rows, whose buffer `block` is: adds its prediction to the residual at `row` and column diagonal - row.
 * `last` has SKEWED_ROWS floats, the latest value of each row, and this updates last[row]. The rows of a diagonal must
 * be taken from the bottom up, so that last[row - 1] is still the value above. */
INLINE void rebuild_value(float *block, size_t cols, size_t row, size_t diagonal, float *last, float up, float left,
                          bool fused) {
    const float *row_before_block = block - cols;
    float *value = block + row * cols + (diagonal - row);
    float above = row > 0 ? last[row - 1] : row_before_block[diagonal];
    last[row] = add_prediction(last[row] * left, above, up, fused) + *value;
    *value = last[row];
}

/* Overwrites the rows * cols residuals in `block` with their values, for 1 to SKEWED_ROWS rows. Also reads the `cols`
 * floats just before `block`, which are the row above it. */
INLINE void rebuild_rows(float *block, size_t rows, size_t cols, float up, float left, bool fused) {
    float last[SKEWED_ROWS] = {0};
    for (size_t diagonal = 0; diagonal < cols + rows - 1; diagonal++) {
        bool crosses_all_rows = rows == SKEWED_ROWS && diagonal >= SKEWED_ROWS - 1 && diagonal < cols;
        if (crosses_all_rows) {
#pragma GCC unroll 8
            for (size_t k = 1; k <= SKEWED_ROWS; k++) {
                rebuild_value(block, cols, SKEWED_ROWS - k, diagonal, last, up, left, fused);
            }
        } else {
#pragma GCC unroll 8
            for (size_t k = 1; k <= SKEWED_ROWS; k++) {
                size_t row = SKEWED_ROWS - k;
                /* The column, diagonal - row, wraps around for a row that has not begun. */
                if (row < rows && diagonal - row < cols)
                    rebuild_value(block, cols, row, diagonal, last, up, left, fused);
            }
        }
    }
}

/* decode_scalar for a stream with two axes, given `in` and `header` from open_stream. Reads the restart table if the
 * job has one. Allocates and frees its own scratch. */
FUNCTION lcs_status decode_matrix(const decode_job *job, stream_reader *in, const stream_header *header) {
    size_t cols = job->cols;
    size_t block_values = MIN(job->rows, SKEWED_ROWS) * cols;
    /* One allocation of 4-byte items: the row above, a block of values, and a block of codes with the read-ahead. */
    float *above = malloc((cols + 2 * block_values + READ_AHEAD) * sizeof(float));
    if (!above) return LCS_NO_MEMORY;
    float *block = above + cols;
    code_supply supply = {
        .in = *in,
        .table = job->bytes + job->size,
        .entries = job->has_restarts ? restart_entries(job->rows * cols) : 0,
        .total = rows_to_decode(job) * cols,
        .buffer = (int32_t *)(block + block_values),
    };
    float up = header->coefficient[0];
    float left = header->coefficient[1];
    float tick = header->tick;
    memset(above, 0, cols * sizeof(float));
    bool valid = true;
    for (size_t row = 0; row < rows_to_decode(job); row += SKEWED_ROWS) {
        size_t rows = MIN(rows_to_decode(job) - row, SKEWED_ROWS);
        size_t count = rows * cols;
        const int32_t *codes = next_codes(&supply, count);
        valid = codes != NULL;
        if (!valid) break;
        for (size_t i = 0; i < count; i++) block[i] = (float)codes[i] * tick;
        /* Two calls, so that each arithmetic gets a loop of its own. */
        if (job->fused) {
            rebuild_rows(block, rows, cols, up, left, true);
        } else {
            rebuild_rows(block, rows, cols, up, left, false);
        }
        deliver(job, block, row * cols, count);
        memcpy(above, block + count - cols, cols * sizeof(float));
    }
    free(above);
    if (!valid) return LCS_BAD_STREAM;
    /* A stream must end with its last row. */
    return rows_to_decode(job) < job->rows || at_end(&supply.in) ? LCS_OK : LCS_BAD_STREAM;
}

/* decode_scalar for a stream with any axes, given `in` and `header` from open_stream. Advances `in`, and ignores a
 * restart table. Allocates and frees scratch for all the values up to the end of the window. */
FUNCTION lcs_status decode_any_axes(const decode_job *job, stream_reader *in, const stream_header *header) {
    size_t total = rows_to_decode(job) * job->cols;
    size_t index[MAX_AXES] = {0}; /* of value i, on each axis */
    size_t stride[MAX_AXES];
    int last_axis = header->axes - 1;
    stride[last_axis] = 1;
    for (int axis = last_axis; axis > 0; axis--) stride[axis - 1] = stride[axis] * header->shape[axis];
    float *values = malloc(total * sizeof(float));
    if (!values) return LCS_NO_MEMORY;
    int32_t codes[CODE_BATCH];
    bool valid = true;
    for (size_t i = 0; i < total; i++) {
        if (i % CODE_BATCH == 0) {
            valid = read_numbers(in, codes, MIN(total - i, CODE_BATCH));
            if (!valid) break;
        }
        float sum = index[last_axis] ? values[i - 1] * header->coefficient[last_axis] : 0;
        for (int axis = 0; axis < last_axis; axis++) {
            if (index[axis] && header->coefficient[axis] != 0) {
                sum = add_prediction(sum, values[i - stride[axis]], header->coefficient[axis], job->fused);
            }
        }
        values[i] = sum + (float)codes[i % CODE_BATCH] * header->tick;
        /* The next index in C order. */
        for (int axis = last_axis; axis >= 0; axis--) {
            index[axis]++;
            if (index[axis] != header->shape[axis]) break;
            index[axis] = 0;
        }
    }
    if (valid) deliver(job, values, 0, total);
    free(values);
    if (!valid) return LCS_BAD_STREAM;
    /* A stream must end with its last row. */
    return rows_to_decode(job) < job->rows || at_end(in) ? LCS_OK : LCS_BAD_STREAM;
}

/* lcs_kernel.decode; kernel.h has the contract. */
FUNCTION lcs_status decode_scalar(const decode_job *job) {
    stream_reader in;
    stream_header header;
    if (!open_stream(job, &in, &header)) return LCS_BAD_STREAM;
    return header.axes == 2 ? decode_matrix(job, &in, &header) : decode_any_axes(job, &in, &header);
}

/* ---- Fitting ----
 *
 * A chunk's two prediction coefficients are chosen by joint least squares. Nothing here touches a buffer.
 *
 * A value is predicted as a * up + b * left, from its neighbours in the row above and the column before. Those are
 * almost collinear, and float32 sums of their products would lose the answer. So the fit uses the same model in other
 * terms:
 *
 *   change = a * gap + excess * left,   where change = value - left, gap = up - left, and excess = a + b - 1.
 *
 * Less a constant, its squared error is
 *
 *   a^2 gap_gap + 2 a excess gap_left + excess^2 left_left - 2 a change_gap - 2 excess change_left. */

/* Each is the sum over a chunk of the product that it names. These three macros serve floats and vectors alike. */
#define MOMENTS(type)                                               \
    struct {                                                        \
        type gap_gap, gap_left, left_left, change_gap, change_left; \
    }
typedef MOMENTS(float) moments;

/* Adds a value's products to its row's sums, and the square of its step from the row above to the row's unrest. */
#define ADD_VALUE(sums, unrest, value, up, left)                                              \
    do {                                                                                      \
        __typeof__(up) gap = (up) - (left), change = (value) - (left), step = (value) - (up); \
        (sums).gap_gap += gap * gap;                                                          \
        (sums).gap_left += gap * (left);                                                      \
        (sums).left_left += (left) * (left);                                                  \
        (sums).change_gap += change * gap;                                                    \
        (sums).change_left += change * (left);                                                \
        (unrest) += step * step;                                                              \
    } while (0)

/* Bits grow with the logarithm of an error, not with its square. So a row's weight is 1 / its unrest, and a few sudden
 * changes do not decide the fit. */
#define ADD_ROW(sums, row, weight)                          \
    do {                                                    \
        (sums).gap_gap += (row).gap_gap * (weight);         \
        (sums).gap_left += (row).gap_left * (weight);       \
        (sums).left_left += (row).left_left * (weight);     \
        (sums).change_gap += (row).change_gap * (weight);   \
        (sums).change_left += (row).change_left * (weight); \
    } while (0)

/* Narrower rows all have the weight 1, because their unrest is mostly chance. */
#define MIN_WEIGHTED_COLS 12

/* What a row's unrest starts from, so that it is never 0: a step of one tick in each column. */
INLINE float least_unrest(const encode_job *job) { return power_of_two(2 * job->tick_power) * (float)job->cols; }

/* The nearest point to x in [low, high]. NaN, as from 0 / 0, gives `low`. */
INLINE double clamp(double x, double low, double high) {
    if (x > high) return high;
    return x > low ? x : low;
}

/* Rounds a coefficient in [-1, 1] to the unit in which it is stored. */
INLINE int in_256ths(double x) { return (int)__builtin_rint(x * COEFFICIENT_SCALE); }

/* The best point on the border |a| + |b| = 1, which has a side for each pair of signs. If no side has a finite cost,
 * it predicts from the row above alone. */
FUNCTION coefficients fit_on_border(moments sums) {
    coefficients best = {COEFFICIENT_SCALE, 0};
    double least_cost = __builtin_inf();
    for (int side = 0; side < 4; side++) {
        int up_sign = side & 1 ? -1 : 1;
        int left_sign = side & 2 ? -1 : 1;
        /* Along a side, a = up_sign t and b = left_sign (1 - t), for t from 0 to 1. So excess = base + slope t, and
         * the squared error is curve t^2 - 2 pull t + its value at t = 0. */
        double base = left_sign - 1;
        double slope = up_sign - left_sign;
        double curve = sums.gap_gap + 2 * up_sign * slope * sums.gap_left + slope * slope * sums.left_left;
        double pull =
            up_sign * (sums.change_gap - base * sums.gap_left) + slope * (sums.change_left - base * sums.left_left);
        double t = curve > 0 ? clamp(pull / curve, 0, 1) : 1;
        double cost = (curve * t - 2 * pull) * t + base * (base * sums.left_left - 2 * sums.change_left);
        if (cost < least_cost) {
            least_cost = cost;
            best = (coefficients){up_sign * in_256ths(t), left_sign * (COEFFICIENT_SCALE - in_256ths(t))};
        }
    }
    return best;
}

/* The best coefficients with |a| + |b| <= 1 for a chunk of this shape. The sums may be infinite or NaN. */
FUNCTION coefficients fit_coefficients(moments sums, size_t rows, size_t cols) {
    if (rows == 1) {
        double b = 1 + (double)sums.change_left / sums.left_left;
        return (coefficients){0, in_256ths(clamp(b, -1, 1))};
    }
    if (cols == 1) {
        double a = (double)sums.change_gap / sums.gap_gap;
        return (coefficients){in_256ths(clamp(a, -1, 1)), 0};
    }
    /* The two normal equations, by Cramer's rule. */
    double determinant = (double)sums.gap_gap * sums.left_left - (double)sums.gap_left * sums.gap_left;
    if (determinant > 0) {
        double a = ((double)sums.change_gap * sums.left_left - (double)sums.change_left * sums.gap_left) / determinant;
        double excess =
            ((double)sums.change_left * sums.gap_gap - (double)sums.change_gap * sums.gap_left) / determinant;
        if (__builtin_fabs(a) + __builtin_fabs(excess + 1 - a) <= 1) {
            /* Rounding the sum, not each part, keeps the data's mean out of the residuals. */
            coefficients fit = {in_256ths(a), in_256ths(excess + 1) - in_256ths(a)};
            if (abs(fit.up) + abs(fit.left) <= COEFFICIENT_SCALE) return fit;
        }
    }
    return fit_on_border(sums);
}

/* ---- Encoding ---- */

/* Reads value `i` of the job, below rows * cols. */
INLINE double value_at(const encode_job *job, size_t i) {
    return job->is_double ? ((const double *)job->values)[i] : ((const float *)job->values)[i];
}

/* Reads the job's values, and returns their sums for the fit. The first row has nothing above it and would skew the
 * fit, so it is left out unless it is the only one. fit_lanes adds in the same order, so that both encoders write the
 * same bytes. */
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
