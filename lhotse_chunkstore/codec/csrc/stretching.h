/* Stretches rows in time, for SpecAugment's warp. Compiled into every kernel, whose compiler vectorises the loop over a
 * row. stretching.py does the same in NumPy, and says where the arithmetic comes from. */

#define CUBIC_SLOPE -0.75f

/* The weight of a row at a distance from 0 to 1. */
INLINE float near_weight(float x) { return ((CUBIC_SLOPE + 2) * x - (CUBIC_SLOPE + 3)) * x * x + 1; }

/* The weight of a row at a distance from 1 to 2. */
INLINE float far_weight(float x) { return CUBIC_SLOPE * (((x - 5) * x + 8) * x - 4); }

/* The row of this number, or the nearest that there is. */
INLINE const float *nearest_row(const float *values, size_t rows, size_t cols, int64_t number) {
    return values + MIN((size_t)MAX(number, 0), rows - 1) * cols;
}

/* lcs_kernel.stretch; kernel.h has the contract. */
FUNCTION void stretch(const float *restrict values, size_t rows, size_t cols, float *restrict out, size_t out_rows) {
    double scale = (float)rows / (float)out_rows;
    for (size_t i = 0; i < out_rows; i++, out += cols) {
        float position = (float)(scale * ((double)i + 0.5) - 0.5), whole = floorf(position), x = position - whole;
        float wa = far_weight(1 + x), wb = near_weight(x), wc = near_weight(1 - x), wd = far_weight(2 - x);
        const float *a = nearest_row(values, rows, cols, (int64_t)whole - 1);
        const float *b = nearest_row(values, rows, cols, (int64_t)whole);
        const float *c = nearest_row(values, rows, cols, (int64_t)whole + 1);
        const float *d = nearest_row(values, rows, cols, (int64_t)whole + 2);
        for (size_t j = 0; j < cols; j++) out[j] = (wa * a[j] + wb * b[j]) + (wc * c[j] + wd * d[j]);
    }
}
