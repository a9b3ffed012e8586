/* Writes numbers as one lilcom bit stream (docs/lilcom.md). Compiled into every kernel. */

#define HEADER_NUMBERS 6 /* of a chunk with two axes */

typedef struct {
    uint8_t *at;
    uint64_t pending;
    uint32_t fill; /* bits in `pending`, below 8 */
} stream_writer;

INLINE uint32_t to_unsigned(int32_t code) { return (uint32_t)code << 1 ^ (uint32_t)(code >> 31); }

/* `length` is at most 56. */
INLINE void put_bits(stream_writer *out, uint64_t bits, uint32_t length) {
    out->pending |= bits << out->fill;
    out->fill += length;
    memcpy(out->at, &out->pending, 8);
    out->at += out->fill >> 3;
    out->pending >>= out->fill & 56;
    out->fill &= 7;
}

/* The encoder's numbers stay below 2^30, so the first width always fits its 5 bits. */
INLINE stream_writer begin_stream(uint8_t *bytes, uint32_t first_width) {
    bytes[0] = 'L';
    bytes[1] = 0;
    return (stream_writer){.at = bytes + 2, .pending = first_width, .fill = 5};
}

INLINE size_t end_stream(const stream_writer *out, const uint8_t *bytes) {
    return (size_t)(out->at - bytes) + (out->fill > 0);
}

INLINE void header_numbers(const encode_job *job, coefficients fit, uint32_t *numbers) {
    int32_t header[HEADER_NUMBERS] = {
        2, job->tick_power, (int32_t)job->rows, fit.up, (int32_t)job->cols, fit.left};
    for (int i = 0; i < HEADER_NUMBERS; i++) numbers[i] = to_unsigned(header[i]);
}

/* `widths` is scratch space for count + 1 bytes. Returns the size of the stream. */
FUNCTION size_t write_numbers(const uint32_t *numbers, size_t count, uint8_t *widths, uint8_t *bytes) {
    int width = 0;
    for (size_t i = 0; i < count; i++) {
        int needed = 31 - __builtin_clz(2 * numbers[i] + 1);
        width = MAX(needed, width - 1);
        widths[i] = (uint8_t)width;
    }
    widths[count] = (uint8_t)width;
    for (size_t i = count; i-- > 0;) {
        int needed = widths[i];
        width = MAX(needed, width - 1);
        widths[i] = (uint8_t)width;
    }

    stream_writer out = begin_stream(bytes, widths[0]);
    uint32_t fell = 0;
    for (size_t i = 0; i < count;) {
        uint32_t own = widths[i], next = widths[i + 1];
        if (LIKELY(own)) {
            uint32_t steps = next != own, rises = next > own, length = own - 1 + (rises | fell);
            uint64_t value = numbers[i] & ((1u << length) - 1);
            put_bits(&out, steps | rises << 1 | value << (1 + steps), 1 + steps + length);
            fell = steps ^ rises;
            i++;
        } else {
            size_t run = 1;
            while (i + run < count && !widths[i + run]) run++;
            uint32_t z = 63 - (uint32_t)__builtin_clzll(run);
            put_bits(&out, (uint64_t)1 << z, z + 1);
            put_bits(&out, run - ((uint64_t)1 << z), z);
            fell = 0;
            i += run;
        }
    }
    return end_stream(&out, bytes);
}
