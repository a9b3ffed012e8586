/* The layout of a Rice payload. docs/internals/rice.md describes it, and has the words: level, raw bits, repeat, block,
 * residual, number, group, width, low bits and high part. */

#define BLOCK_ROWS 16
/* The vectors that a column of a block fills. */
#define PER_COLUMN (BLOCK_ROWS / SHORT_LANES)
#define GROUP_VALUES 256
/* Low bits and raw bits are packed into this many 16-bit words side by side, which make a *line*. */
#define LINE_WORDS 16
#define LINE_SIZE (LINE_WORDS * sizeof(uint16_t))
#define MAX_RAW_BITS 16
/* A width takes half a byte. */
#define WIDTH_BITS 4
/* A high part counts modulo 2^6, so that a decoder needs only the position of a bit within its 64-bit word. */
#define HIGH_BITS 6
/* A coefficient is stored in units of 2^-15. The least is the negative of this. */
#define MAX_COEFFICIENT INT16_MAX

typedef struct __attribute__((packed)) {
    uint8_t raw_bits;
    int32_t offset;
    int16_t up, left;
    uint16_t repeats;
} rice_header;

/* `count` rows from row `first` on are copies of the row before them, and are not stored. */
typedef struct __attribute__((packed)) {
    uint16_t first, count;
} rice_repeat;

INLINE size_t divide_up(size_t x, size_t step) { return (x + step - 1) / step; }
INLINE size_t round_up(size_t x, size_t step) { return divide_up(x, step) * step; }

/* The bytes that the widths of so many numbers take. */
INLINE size_t widths_size(size_t count) { return divide_up(count, 2 * GROUP_VALUES); }

/* The bytes that `count` fields of `bits` bits take. A word holds the fields of every LINE_WORDS-th value. */
INLINE size_t packed_size(size_t count, size_t bits) {
    size_t bits_down = divide_up(count, LINE_WORDS) * bits;
    return divide_up(bits_down, 16) * LINE_SIZE;
}

/* Reads the byte of `widths` that holds the width of this group. */
INLINE unsigned width_of(const uint8_t *widths, size_t group) {
    return (widths[group / 2] >> (group % 2 * WIDTH_BITS)) % (1 << WIDTH_BITS);
}

/* Calls function(width, ...) with the width as a constant, so that each gets code with no loop or variable shift. */
#define WITH_CONSTANT_WIDTH(width, function, ...) \
    switch (width) {                              \
    case 0:                                       \
        function(0, __VA_ARGS__);                 \
        break;                                    \
    case 1:                                       \
        function(1, __VA_ARGS__);                 \
        break;                                    \
    case 2:                                       \
        function(2, __VA_ARGS__);                 \
        break;                                    \
    case 3:                                       \
        function(3, __VA_ARGS__);                 \
        break;                                    \
    case 4:                                       \
        function(4, __VA_ARGS__);                 \
        break;                                    \
    case 5:                                       \
        function(5, __VA_ARGS__);                 \
        break;                                    \
    case 6:                                       \
        function(6, __VA_ARGS__);                 \
        break;                                    \
    case 7:                                       \
        function(7, __VA_ARGS__);                 \
        break;                                    \
    case 8:                                       \
        function(8, __VA_ARGS__);                 \
        break;                                    \
    case 9:                                       \
        function(9, __VA_ARGS__);                 \
        break;                                    \
    case 10:                                      \
        function(10, __VA_ARGS__);                \
        break;                                    \
    case 11:                                      \
        function(11, __VA_ARGS__);                \
        break;                                    \
    case 12:                                      \
        function(12, __VA_ARGS__);                \
        break;                                    \
    default:                                      \
        function(width, __VA_ARGS__);             \
    }
