/* Writes numbers as one stream (docs/lilcom.md). Compiled into every kernel. Nothing here checks for room: a buffer
 * of encoded_bound() bytes has enough. */

/* The encoder always writes two axes. Its header is that count, the tick's power, and two numbers for each axis. */
#define ENCODED_AXES 2
#define HEADER_NUMBERS (2 + 2 * ENCODED_AXES)

/* With the 7 bits that may be pending this makes 63, so the shift that drops whole bytes stays below 64. */
#define MAX_PUT_BITS 56

typedef struct {
    uint8_t *next;         /* the first byte that is not complete */
    uint64_t pending;      /* the bits of that byte */
    uint32_t pending_bits; /* how many they are: below 8 */
} stream_writer;

/* Folds a code into a number: 0, -1, 1, -2 become 0, 1, 2, 3. The right shift fills a word with the sign. */
INLINE uint32_t to_unsigned(int32_t code) { return ((uint32_t)code << 1) ^ (uint32_t)(code >> 31); }

/* Appends `length` bits, at most MAX_PUT_BITS. `bits` has none set above those. Whatever the length, it writes
 * WORD_SIZE bytes at out->next, so the stream needs that much slack. */
INLINE void put_bits(stream_writer *out, uint64_t bits, uint32_t length) {
    out->pending |= bits << out->pending_bits;
    out->pending_bits += length;
    memcpy(out->next, &out->pending, WORD_SIZE);
    out->next += out->pending_bits / 8;
    out->pending >>= out->pending_bits & 56; /* 0b111000 rounds a count below 64 down to whole bytes */
    out->pending_bits %= 8;
}

/* Writes STREAM_PREFIX_SIZE bytes to `bytes`, and returns a writer with the first width pending. CODE_LIMIT keeps that
 * below FIRST_WIDTH_ESCAPE, so it needs no further bit. */
INLINE stream_writer begin_stream(uint8_t *bytes, uint32_t first_width) {
    bytes[0] = STREAM_MARKER;
    bytes[1] = 0;
    return (stream_writer){
        .next = bytes + STREAM_PREFIX_SIZE, .pending = first_width, .pending_bits = FIRST_WIDTH_BITS};
}

/* The size of the stream that began at `bytes`. Writes nothing: the last put_bits stored the padded last byte. */
INLINE size_t end_stream(const stream_writer *out, const uint8_t *bytes) {
    return (size_t)(out->next - bytes) + (out->pending_bits > 0);
}

/* Writes the job's header to `numbers`, which has HEADER_NUMBERS elements. Touches none of the job's buffers. */
INLINE void header_numbers(const encode_job *job, coefficients fit, uint32_t *numbers) {
    int32_t header[HEADER_NUMBERS] = {
        ENCODED_AXES, job->tick_power, (int32_t)job->rows, fit.up, (int32_t)job->cols, fit.left,
    };
    for (int i = 0; i < HEADER_NUMBERS; i++) numbers[i] = to_unsigned(header[i]);
}

/* Reads `count` numbers, the header's first, each below 2 * CODE_LIMIT. Writes them as a stream to `bytes`, which holds
 * encoded_bound(count - HEADER_NUMBERS) bytes, and returns its size. `widths` is count + 1 bytes of scratch. */
FUNCTION size_t write_numbers(const uint32_t *numbers, size_t count, uint8_t *widths, uint8_t *bytes) {
    /* The smallest widths that hold the numbers and differ by at most one. The forward pass limits how fast they fall,
     * and the backward pass how fast they rise. */
    int width = 0;
    for (size_t i = 0; i < count; i++) {
        /* A number's bit length is the index of the top bit of 2 * number + 1, which is never 0, as clz requires. */
        int needed = 31 - __builtin_clz(2 * numbers[i] + 1);
        width = MAX(needed, width - 1);
        widths[i] = (uint8_t)width;
    }
    widths[count] = (uint8_t)width; /* the last number's step says "the same" */
    for (size_t i = count; i-- > 0;) {
        int needed = widths[i];
        width = MAX(needed, width - 1);
        widths[i] = (uint8_t)width;
    }

    stream_writer out = begin_stream(bytes, widths[0]);
    uint32_t fell = 0;
    for (size_t i = 0; i < count;) {
        uint32_t own_width = widths[i];
        uint32_t next_width = widths[i + 1];
        if (LIKELY(own_width > 0)) {
            /* The reverse of take_number. */
            uint32_t changes = next_width != own_width;
            uint32_t rises = next_width > own_width;
            uint32_t stored_length = own_width - 1 + (rises | fell);
            uint64_t stored = numbers[i] & ((1u << stored_length) - 1);
            uint32_t step = changes | (rises << 1);
            put_bits(&out, step | (stored << (1 + changes)), 1 + changes + stored_length);
            fell = changes ^ rises;
            i++;
        } else {
            /* The reverse of start_zero_run. */
            size_t zeros = 1;
            while (i + zeros < count && widths[i + zeros] == 0) zeros++;
            uint32_t exponent = 63 - (uint32_t)__builtin_clzll(zeros);
            uint64_t power = (uint64_t)1 << exponent;
            put_bits(&out, power, exponent + 1);
            put_bits(&out, zeros - power, exponent);
            fell = 0;
            i += zeros;
        }
    }
    return end_stream(&out, bytes);
}
