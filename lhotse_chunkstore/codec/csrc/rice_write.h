/* Turns a Rice chunk's numbers into bits. Nothing here knows of rows or columns. Written against the operations in
 * shorts.h. */

/* The bits up to the highest one that is set; 0 for 0. */
INLINE unsigned bits_in(uint32_t x) { return x ? 32 - (unsigned)__builtin_clz(x) : 0; }

/* Reads GROUP_VALUES values, and returns the sum of how far each is above `least`, modulo 2^16. The vectors add signed
 * values, so each is lowered by 2^15 for that. */
INLINE uint32_t sum_group(const uint16_t *values, uint16_t least) {
    vpairs sums = {0};
#pragma GCC unroll 16
    for (size_t i = 0; i < GROUP_VALUES; i += SHORT_LANES) {
        sums += multiply_pairs(load_shorts(values + i) - (uint16_t)(least + (1 << 15)), splat_short(1));
    }
    int32_t sum = GROUP_VALUES << 15;
    for (int lane = 0; lane < SHORT_LANES / 2; lane++) sum += sums[lane];
    return (uint32_t)sum;
}

/* Reads a group of `count` numbers, which zeros fill up to GROUP_VALUES. The logarithm of their mean, rounded down, is
 * within 0.002 bits a value of the best width on speech. It also keeps the high parts' mean below 2, whatever the
 * outliers. The width is raised if one of them would not fit in HIGH_BITS. */
INLINE unsigned choose_width(const uint16_t *numbers, size_t count) {
    uint32_t sum = sum_group(numbers, 0);
    uint16_t bits_seen = 0;
    for (size_t i = 0; i < GROUP_VALUES; i++) bits_seen |= numbers[i];
    uint32_t mean = LIKELY(count == GROUP_VALUES) ? sum / GROUP_VALUES : sum / (uint32_t)count;
    return bits_in(mean >> 1 | (uint32_t)bits_seen >> HIGH_BITS);
}

/* Reads GROUP_VALUES values, and writes their low `bits` bits as that many lines. */
INLINE void pack(unsigned bits, const uint16_t *values, uint8_t *lines) {
    for (size_t lane = 0; bits > 0 && lane < LINE_WORDS; lane += SHORT_LANES) {
        vshort words = splat_short(0);
#pragma GCC unroll 16
        for (size_t k = 0; k < GROUP_VALUES / LINE_WORDS; k++) {
            vshort fields = load_shorts(values + k * LINE_WORDS + lane) & (uint16_t)((1u << bits) - 1);
            unsigned shift = k * bits % SHORT_BITS;
            words |= fields << shift;
            if (shift + bits < SHORT_BITS) continue;
            store_shorts(lines + k * bits / SHORT_BITS * LINE_SIZE + lane * sizeof(uint16_t), words);
            words = shift + bits > SHORT_BITS ? fields >> (SHORT_BITS - shift) : splat_short(0);
        }
    }
}

/* Reads GROUP_VALUES numbers. Writes `width` lines, and their GROUP_VALUES high parts. */
INLINE void split_group(unsigned width, const uint16_t *numbers, uint8_t *lines, uint8_t *highs) {
    pack(width, numbers, lines);
#pragma GCC unroll 8
    for (size_t i = 0; i < GROUP_VALUES; i += 2 * SHORT_LANES) {
        store_bytes(highs + i, load_shorts(numbers + i) >> width, load_shorts(numbers + i + SHORT_LANES) >> width);
    }
}

#define EIGHTS (GROUP_VALUES / 8)
#define HALF_WORD_BITS 32

typedef uint32_t vhalves __attribute__((vector_size(sizeof(vshort))));
typedef uint64_t vwords __attribute__((vector_size(sizeof(vshort))));

/* Reads GROUP_VALUES high parts. For each eight, writes their bits in unary, and the count of those bits. If four take
 * more than a half word, the count is over 255 instead, and the bits are anything. */
INLINE void join_eights(const uint8_t *highs, uint64_t *bits, uint64_t *counts) {
#pragma GCC unroll 2
    for (size_t i = 0; i < EIGHTS; i += sizeof(vwords) / WORD_SIZE) {
        vhalves four = (vhalves)load_shorts(highs + 8 * i), ones = {0}, one = ones + 1;
        /* Each byte becomes the place of its 1: the sum of the bytes up to it, and the count of those before it. */
        vhalves places = four + (four << 8);
        places += (places << 16) + 0x03020100;
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) ones |= one << (places >> (8 * k) & (HALF_WORD_BITS - 1));
        vwords lasts = (vwords)(places >> 24), too_long = (vwords)(places & 0xE0000000);
        vwords first_count = (lasts & (HALF_WORD_BITS - 1)) + 1;
        vwords joined = ((vwords)ones & UINT32_MAX) | (vwords)ones >> HALF_WORD_BITS << first_count;
        store_shorts(bits + i, (vshort)joined);
        store_shorts(counts + i, (vshort)(first_count + (lasts >> HALF_WORD_BITS) + 1 + (too_long >> 2)));
    }
}

/* Reads `count` high parts, each below 2^HIGH_BITS, and appends each as zeros and a final 1. */
INLINE void put_one_by_one(stream_writer *out, const uint8_t *highs, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t half = highs[i] / 2u, rest = highs[i] + 1 - half; /* the whole can be over MAX_PUT_BITS */
        put_bits(out, 0, half);
        put_bits(out, (uint64_t)1 << (rest - 1), rest);
    }
}

/* Reads `count` high parts, with slack up to a whole group. Writes them in unary, with WORD_SIZE bytes of slack, and
 * returns the end. Sixteen take 34 bits on average, so they nearly always go at once. */
FUNCTION uint8_t *write_unary(const uint8_t *highs, size_t count, uint8_t *bytes) {
    stream_writer out = {.next = bytes};
    for (size_t first = 0; first < count; first += GROUP_VALUES, highs += GROUP_VALUES) {
        uint64_t bits[EIGHTS], counts[EIGHTS];
        join_eights(highs, bits, counts);
        size_t in_group = MIN(GROUP_VALUES, count - first), eights = in_group / 16 * 2;
#pragma GCC unroll 2
        for (size_t i = 0; i < eights; i += 2) {
            if (LIKELY(counts[i] + counts[i + 1] <= MAX_PUT_BITS)) {
                put_bits(&out, bits[i] | bits[i + 1] << counts[i], (uint32_t)(counts[i] + counts[i + 1]));
            } else {
                put_one_by_one(&out, highs + 8 * i, 16);
            }
        }
        put_one_by_one(&out, highs + 8 * eights, in_group - 8 * eights);
    }
    return bytes + end_stream(&out, bytes);
}

/* Writes the widths, the raw bits, the low bits and the unary part for `count` values, and returns their end. Needs
 * RICE_SLACK bytes of slack there. `numbers` and `raw` have zeros after their `count` values up to a whole
 * group, and `highs` is scratch of as many bytes. */
FUNCTION uint8_t *write_parts(const uint16_t *numbers, const uint16_t *raw, unsigned raw_bits, size_t count,
                              uint8_t *highs, uint8_t *out) {
    uint8_t *widths = memset(out, 0, widths_size(count));
    out += widths_size(count);
    for (size_t i = 0; raw_bits > 0 && i < count; i += GROUP_VALUES) {
        pack(raw_bits, raw + i, out + packed_size(i, raw_bits));
    }
    out += packed_size(count, raw_bits);
    for (size_t i = 0; i < count; i += GROUP_VALUES) {
        size_t group = i / GROUP_VALUES, in_group = MIN(GROUP_VALUES, count - i);
        unsigned width = choose_width(numbers + i, in_group);
        widths[group / 2] |= (uint8_t)(width << (group % 2 * WIDTH_BITS));
        WITH_CONSTANT_WIDTH(width, split_group, numbers + i, out, highs + i)
        out += packed_size(in_group, width);
    }
    return write_unary(highs, count, out);
}
