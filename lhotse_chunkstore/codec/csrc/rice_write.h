/* Turns a Rice chunk's numbers into bits. Nothing here knows of rows or columns. Written against the operations in
 * shorts.h. */

/* The bits up to the highest one that is set; 0 for 0. */
INLINE unsigned bits_in(uint32_t x) { return x ? 32 - (unsigned)__builtin_clz(x) : 0; }

/* Reads a group of `count` numbers, which zeros fill up to GROUP_VALUES. The logarithm of their mean, rounded down, is
 * within 0.002 bits a value of the best width on speech. It also keeps the high parts' mean below 2, whatever the
 * outliers. The width is raised if one of them would not fit in HIGH_BITS. */
INLINE unsigned choose_width(const uint16_t *numbers, size_t count) {
    uint32_t sum = 0;
    uint16_t bits_seen = 0;
    for (size_t i = 0; i < GROUP_VALUES; i++) {
        sum += numbers[i];
        bits_seen |= numbers[i];
    }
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

/* Reads GROUP_VALUES numbers. Writes `width` lines, and the GROUP_VALUES lengths that they have in unary. */
INLINE void split_group(unsigned width, const uint16_t *numbers, uint8_t *lines, uint8_t *lengths) {
    pack(width, numbers, lines);
#pragma GCC unroll 4
    for (size_t i = 0; i < GROUP_VALUES; i += SHORT_LANES) {
        store_bytes(lengths + i, (load_shorts(numbers + i) >> width) + 1);
    }
}

/* A word with 1 in each byte. Multiplying by it adds to each byte all those below it. */
#define EACH_BYTE (UINT64_MAX / UINT8_MAX)
/* Eight lengths with none of these bits add up to less than 256. */
#define LONG_LENGTHS (0xE0 * EACH_BYTE)

/* Reads `count` lengths of 1 to 2^HIGH_BITS. Writes each as zeros and a final 1, with WORD_SIZE bytes of slack, and
 * returns the end. */
FUNCTION uint8_t *write_unary(const uint8_t *lengths, size_t count, uint8_t *bytes) {
    stream_writer out = {.next = bytes};
    for (size_t i = 0; i < count;) {
        uint64_t eight = LIKELY(i + WORD_SIZE <= count) ? load_word(lengths + i) : LONG_LENGTHS;
        uint64_t ends = eight * EACH_BYTE;
        uint32_t total = (uint32_t)(ends >> 56);
        if (LIKELY(!(eight & LONG_LENGTHS) && total <= MAX_PUT_BITS)) {
            uint64_t bits = 0;
#pragma GCC unroll 8
            for (int k = 0; k < WORD_SIZE; k++) bits |= (uint64_t)1 << (ends >> (8 * k) & 63);
            put_bits(&out, bits >> 1, total);
            i += WORD_SIZE;
        } else {
            uint32_t zeros = (lengths[i] - 1u) / 2; /* in two halves, as one can be over MAX_PUT_BITS */
            put_bits(&out, 0, zeros);
            put_bits(&out, (uint64_t)1 << (lengths[i] - zeros - 1), lengths[i] - zeros);
            i++;
        }
    }
    return bytes + end_stream(&out, bytes);
}

/* Writes the widths, the raw bits, the low bits and the unary part for `count` values, and returns their end. Needs
 * RICE_SLACK bytes of slack there. `numbers` and `raw` have zeros after their `count` values up to a whole
 * group, and `lengths` is scratch of as many bytes. */
FUNCTION uint8_t *write_parts(const uint16_t *numbers, const uint16_t *raw, unsigned raw_bits, size_t count,
                              uint8_t *lengths, uint8_t *out) {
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
        WITH_CONSTANT_WIDTH(width, split_group, numbers + i, out, lengths + i)
        out += packed_size(in_group, width);
    }
    return write_unary(lengths, count, out);
}
