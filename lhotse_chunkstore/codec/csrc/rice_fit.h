/* Chooses a Rice chunk's two coefficients. The sums are integers, so every kernel, and ../rice_numpy.py, chooses the
 * same. Written against the operations in shorts.h.
 *
 * With x for a level, and u, l and d for those above it, to its left and above that, a residual is about
 *
 *   (x - left l) - up (u - left d)  =  (x - up u) - left (l - up d).
 *
 * Each form gives one coefficient by least squares when the other is fixed, so the two take turns. */

/* A sample of every fourth column costs 0.005 bits a value on speech. */
#define SAMPLE_STEP 4
#define MAX_SAMPLE_COLS 32
#define MAX_SAMPLE_VALUES 4096
/* Sampled levels are cut to this many bits and a sign. A lane adds about a quarter of the sample's products at most,
 * which is 2^10 * 2^20, and half of what it can hold. */
#define SAMPLE_BITS 10
/* A third round saves 0.001 bits a value. */
#define FIT_ROUNDS 2

enum {
    HERE,
    ABOVE,
    BEFORE,
    DIAGONAL,
    NEIGHBOURS
};

/* A chunk's levels, column by column. Rows from `rows` up to `stride`, and the value before the first column, can be
 * read, and hold anything. */
typedef struct {
    const uint16_t *levels;
    size_t rows, cols;
    size_t stride; /* a multiple of BLOCK_ROWS */
} level_columns;

/* All ones in the lanes whose row is in [start, stop), when the first lane has row `row`. All are below 2^16. */
INLINE vshort rows_within(size_t row, size_t start, size_t stop) {
    static const uint16_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vshort rows = load_shorts(lanes) + (uint16_t)row;
    return (vshort)(rows >= (uint16_t)start) & (vshort)(rows < (uint16_t)stop);
}

/* Reads a sample of the levels, shifted right by `shift`. Writes the sum of the products of each two neighbours. */
INLINE void sum_products(level_columns from, unsigned shift, double sums[NEIGHBOURS][NEIGHBOURS]) {
    size_t step = MAX(SAMPLE_STEP, divide_up(from.cols, MAX_SAMPLE_COLS));
    size_t rows = MIN(from.rows, MAX_SAMPLE_VALUES / divide_up(from.cols, step));
    vpairs products[NEIGHBOURS][NEIGHBOURS] = {0};
    for (size_t row = 0; row < rows; row += SHORT_LANES) {
        vshort is_there = rows_within(row, 0, rows), has_above = rows_within(row, 1, rows);
        /* The sample ends with the last column, which has one before it if any has. */
        for (size_t col = (from.cols - 1) % step; col < from.cols; col += step) {
            const uint16_t *here = from.levels + col * from.stride + row;
            vshort near[NEIGHBOURS] = {load_shorts(here) & is_there, load_shorts(here - 1) & has_above};
            if (col > 0) {
                near[BEFORE] = load_shorts(here - from.stride) & is_there;
                near[DIAGONAL] = load_shorts(here - from.stride - 1) & has_above;
            }
#pragma GCC unroll 4
            for (int i = 0; i < NEIGHBOURS; i++) {
                near[i] = (vshort)((vshort_signed)near[i] >> shift);
#pragma GCC unroll 4
                for (int j = 0; j <= i; j++) products[i][j] += multiply_pairs(near[i], near[j]);
            }
        }
    }
    for (int i = 0; i < NEIGHBOURS; i++) {
        for (int j = 0; j <= i; j++) {
            int64_t sum = 0;
            for (int lane = 0; lane < SHORT_LANES / 2; lane++) sum += products[i][j][lane];
            sums[i][j] = sums[j][i] = (double)sum;
        }
    }
}

/* The best coefficient for the neighbour `near`, ABOVE or BEFORE, when that of `far`, the other, is `fixed`. */
INLINE double best_coefficient(double sums[NEIGHBOURS][NEIGHBOURS], int near, int far, double fixed) {
    double pull = sums[HERE][near] - fixed * (sums[HERE][DIAGONAL] + sums[far][near] - fixed * sums[far][DIAGONAL]);
    double curve = sums[near][near] - fixed * (2 * sums[near][DIAGONAL] - fixed * sums[DIAGONAL][DIAGONAL]);
    return curve > 0 ? clamp(pull / curve, -1, 1) : 0;
}

/* Sets header->up and header->left. Every level lies in [-reach - 1, reach]. */
FUNCTION void fit_levels(level_columns from, uint32_t reach, rice_header *header) {
    double sums[NEIGHBOURS][NEIGHBOURS];
    sum_products(from, bits_in(reach >> SAMPLE_BITS), sums);
    double up = 0, left = 0;
    for (int round = 0; round < FIT_ROUNDS; round++) {
        up = best_coefficient(sums, ABOVE, BEFORE, left);
        left = best_coefficient(sums, BEFORE, ABOVE, up);
    }
    header->up = (int16_t)(up * MAX_COEFFICIENT);
    header->left = (int16_t)(left * MAX_COEFFICIENT);
}
