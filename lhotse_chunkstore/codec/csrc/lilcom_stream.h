/* The numbers of one lilcom stream (docs/internals/lilcom.md), read and written. Compiled into every kernel. */

/* ---- Reading ----
 *
 * Nothing here reads outside a reader's `size` bytes, whatever they hold, so a stream needs no slack. */

typedef struct {
    const uint8_t *bytes;
    size_t size;
    uint64_t bit;        /* the next to read, counted from `bytes`; an invalid stream can take it past the end */
    uint64_t zeros_left; /* in the current zero run */
    uint32_t width;      /* of the next number */
    uint32_t fell;       /* 1 when the number before it was wider, or else 0 */
} stream_reader;

/* A word that is loaded from the byte of the next bit starts with at most 7 bits that were read already. */
#define PEEK_BITS (64 - 7)

/* Three numbers whose first width is in this range can be taken from one word with no check between them. Falling, the
 * widths are 3, 2, 1, so none starts a zero run. Rising, they take (16 + 2) + (17 + 2) + (18 + 2) = PEEK_BITS bits. */
#define TRIPLE_MIN_WIDTH 3
#define TRIPLE_MAX_WIDTH 16

/* The largest value of the first width's field. One more bit follows it and is added, to reach MAX_WIDTH. */
#define FIRST_WIDTH_ESCAPE ((1 << FIRST_WIDTH_BITS) - 1)

/* 2^exponent, for an exponent from -126 to 127. */
INLINE float power_of_two(int exponent) {
    uint32_t bits = (uint32_t)(exponent + FLOAT_EXPONENT_BIAS) << FLOAT_FRACTION_BITS;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The next PEEK_BITS bits or more, without advancing. Past the end of the stream they are zeros. */
INLINE uint64_t peek_bits(const stream_reader *in) {
    uint64_t byte = in->bit / 8;
    uint64_t word = 0;
    if (LIKELY(byte + WORD_SIZE <= in->size)) {
        word = load_word(in->bytes + byte);
    } else {
        for (uint64_t i = byte; i < in->size; i++) word |= (uint64_t)in->bytes[i] << (8 * (i - byte));
    }
    return word >> (in->bit % 8);
}

/* Unfolds a number: 0, 1, 2, 3 become 0, -1, 1, -2. */
INLINE int32_t to_signed(uint32_t number) { return (int32_t)((number >> 1) ^ (0u - (number & 1))); }

/* Takes a number of width 1 to MAX_WIDTH off *bits, which must hold the stream's next in->width + 2 bits, and returns
 * it unfolded. Advances `in`, but reads none of its bytes. It has no branch, as the steps are unpredictable. */
INLINE int32_t take_number(stream_reader *in, uint64_t *bits) {
    uint32_t changes = *bits & 1;
    uint32_t rises = changes & (uint32_t)(*bits >> 1);
    uint32_t top_is_stored = rises | in->fell;
    /* The step takes 1 + changes bits, and the number width - 1 + top_is_stored. */
    uint32_t length = (in->width + changes) + top_is_stored;
    uint32_t top = 1u << (in->width - 1);
    uint32_t after_step = (uint32_t)(*bits >> (1 + changes));
    uint32_t implied_top = top & (top_is_stored - 1);
    uint32_t number = (after_step | implied_top) & (2 * top - 1);
    *bits >>= length;
    in->bit += length;
    in->fell = changes ^ rises;
    in->width += rises - in->fell;
    return to_signed(number);
}

/* Reads the length of a zero run into in->zeros_left, and advances. The length is 2^exponent + rest, stored as
 * `exponent` zero bits, a one bit, and `rest` in `exponent` bits. Returns false, changing nothing, if the exponent is
 * 32 or more. */
INLINE bool start_zero_run(stream_reader *in) {
    uint64_t bits = peek_bits(in);
    if ((uint32_t)bits == 0) return false;
    int exponent = __builtin_ctzll(bits);
    in->bit += (uint64_t)exponent + 1;
    uint64_t power = (uint64_t)1 << exponent;
    in->zeros_left = power + (peek_bits(in) & (power - 1));
    in->bit += (uint64_t)exponent;
    return true;
}

/* Reads `count` numbers, writes them unfolded to `out`, which has `count` elements, and advances the reader. Returns
 * false if the stream is invalid or ends first. The reader is then unchanged, and `out` may be partly written. */
FUNCTION bool read_numbers(stream_reader *reader, int32_t *out, size_t count) {
    stream_reader in = *reader; /* a local copy stays in registers */
    int32_t *end = out + count;
    while (out < end) {
        /* A width below the range wraps around, so one comparison checks both ends. */
        while (in.width - TRIPLE_MIN_WIDTH <= TRIPLE_MAX_WIDTH - TRIPLE_MIN_WIDTH && end - out >= 3 &&
               in.bit / 8 + WORD_SIZE <= in.size) {
            uint64_t bits = load_word(in.bytes + in.bit / 8) >> (in.bit % 8);
            out[0] = take_number(&in, &bits);
            out[1] = take_number(&in, &bits);
            out[2] = take_number(&in, &bits);
            out += 3;
        }
        if (out == end) break;
        if (in.width > MAX_WIDTH) return false;
        if (in.width > 0) {
            uint64_t bits = peek_bits(&in);
            *out++ = take_number(&in, &bits);
        } else {
            if (in.zeros_left == 0 && !start_zero_run(&in)) return false;
            size_t zeros = (size_t)MIN(in.zeros_left, (uint64_t)(end - out));
            memset(out, 0, zeros * sizeof *out);
            out += zeros;
            in.zeros_left -= zeros;
            in.width = in.zeros_left == 0 ? 1 : 0;
            in.fell = 0;
        }
        if (in.bit > (uint64_t)in.size * 8) return false;
    }
    *reader = in;
    return true;
}

/* Whether nothing but the last byte's padding is left. Reads none of the bytes. */
INLINE bool at_end(const stream_reader *in) { return (in->bit + 7) / 8 == in->size; }

/* Reads the header of a stream of `size` bytes into *header, and sets *in to the first code. Returns false if the
 * header is invalid, and both then hold anything. */
FUNCTION bool take_header(const uint8_t *bytes, size_t size, stream_reader *in, stream_header *header) {
    if (size <= STREAM_PREFIX_SIZE || bytes[0] != STREAM_MARKER || bytes[1] != 0) return false;
    *in = (stream_reader){.bytes = bytes, .size = size, .bit = 8 * STREAM_PREFIX_SIZE + FIRST_WIDTH_BITS};
    in->width = bytes[STREAM_PREFIX_SIZE] & FIRST_WIDTH_ESCAPE;
    if (in->width == FIRST_WIDTH_ESCAPE) {
        in->width += (bytes[STREAM_PREFIX_SIZE] >> FIRST_WIDTH_BITS) & 1;
        in->bit++;
    }

    /* The header is made of pairs: the axes and the tick's power, then each axis's length and coefficient. */
    int32_t fields[2 * MAX_AXES];
    if (!read_numbers(in, fields, 2)) return false;
    if (fields[0] < 1 || fields[0] > MAX_AXES) return false;
    if (fields[1] < -MAX_TICK_POWER || fields[1] > MAX_TICK_POWER) return false;
    header->axes = fields[0];
    header->tick = power_of_two(fields[1]);

    if (!read_numbers(in, fields, 2 * (size_t)header->axes)) return false;
    for (int axis = 0; axis < header->axes; axis++) {
        int32_t length = fields[2 * axis];
        int32_t coefficient = fields[2 * axis + 1];
        if (length < 1 || coefficient < -COEFFICIENT_SCALE || coefficient > COEFFICIENT_SCALE) return false;
        header->shape[axis] = (size_t)length;
        header->coefficient[axis] = (float)coefficient / COEFFICIENT_SCALE;
    }
    return true;
}

/* lcs_kernel.read_header; kernel.h has the contract. */
FUNCTION bool read_header(const uint8_t *bytes, size_t size, stream_header *header) {
    stream_reader in;
    return take_header(bytes, size, &in, header);
}

/* take_header for a job's stream, which must also have the job's shape. Uses only its bytes, size, rows and cols. */
FUNCTION bool open_stream(const decode_job *job, stream_reader *in, stream_header *header) {
    if (!take_header(job->bytes, job->size, in, header)) return false;
    size_t cols = 1;
    for (int axis = 1; axis < header->axes; axis++) {
        if (__builtin_mul_overflow(cols, header->shape[axis], &cols)) return false;
    }
    return header->shape[0] == job->rows && cols == job->cols;
}

/* ---- Writing ----
 *
 * Nothing here checks for room: a buffer of encoded_bound() bytes has enough. */

/* The coefficients of the value above and of the one to the left, in 256ths. |up| + |left| never exceeds
 * COEFFICIENT_SCALE, so that a rounding difference cannot grow. */
typedef struct {
    int up, left;
} coefficients;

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
