/* Chooses a chunk's two prediction coefficients by joint least squares. Nothing here touches a buffer.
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

/* a and b, in 256ths. |up| + |left| never exceeds COEFFICIENT_SCALE, so that a rounding difference cannot grow. */
typedef struct {
    int up, left;
} coefficients;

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
