/* Chooses a chunk's two prediction coefficients by joint least squares. */

/* In 256ths. |up| + |left| never exceeds 256, so that a rounding difference cannot grow. */
typedef struct {
    int up, left;
} coefficients;

/* Sums of products of l = left, d = up - left and e = value - left. The raw neighbours are almost
 * collinear, and float32 sums of them would lose the answer. The model is e = a d + g l, where a
 * is the coefficient of `up` and g + 1 is the sum of both. */
typedef struct {
    float dd, dl, ll, ed, el;
} moments;

INLINE double clamp(double x, double low, double high) { return x > high ? high : x > low ? x : low; }
INLINE int in_256ths(double x) { return (int)__builtin_rint(x * 256); }

/* The best point on the border |up| + |left| = 1. */
FUNCTION coefficients fit_on_border(moments m) {
    coefficients best = {256, 0};
    double least = __builtin_inf();
    for (int side = 0; side < 4; side++) {
        int up = side & 1 ? -1 : 1, left = side & 2 ? -1 : 1;
        /* Along a side, a = up t and g = g0 + slope t, for t from 0 to 1. */
        double g0 = left - 1, slope = up - left;
        double curve = m.dd + 2 * up * slope * m.dl + slope * slope * m.ll;
        double pull = up * (m.ed - g0 * m.dl) + slope * (m.el - g0 * m.ll);
        double t = curve > 0 ? clamp(pull / curve, 0, 1) : 1;
        double cost = (curve * t - 2 * pull) * t + g0 * (g0 * m.ll - 2 * m.el);
        if (cost < least) {
            least = cost;
            best = (coefficients){up * in_256ths(t), left * (256 - in_256ths(t))};
        }
    }
    return best;
}

FUNCTION coefficients fit_coefficients(moments m, size_t rows, size_t cols) {
    if (rows == 1) return (coefficients){0, in_256ths(clamp(1 + (double)m.el / m.ll, -1, 1))};
    if (cols == 1) return (coefficients){in_256ths(clamp((double)m.ed / m.dd, -1, 1)), 0};
    double determinant = (double)m.dd * m.ll - (double)m.dl * m.dl;
    if (determinant > 0) {
        double a = ((double)m.ed * m.ll - (double)m.el * m.dl) / determinant;
        double g = ((double)m.el * m.dd - (double)m.ed * m.dl) / determinant;
        if (__builtin_fabs(a) + __builtin_fabs(g + 1 - a) <= 1) {
            /* Rounding the sum, not each part, keeps the data's mean out of the residuals. */
            coefficients fit = {in_256ths(a), in_256ths(g + 1) - in_256ths(a)};
            if (abs(fit.up) + abs(fit.left) <= 256) return fit;
        }
    }
    return fit_on_border(m);
}
