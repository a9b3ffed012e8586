/* Reads the numbers of one lilcom bit stream (docs/lilcom.md). Compiled into every kernel. */

typedef struct {
    const uint8_t *bytes;
    size_t size;
    uint64_t bit;
    uint64_t run;   /* zeros left in the current run */
    uint32_t width; /* of the next number */
    uint32_t fell;  /* 1 when the number before it was wider */
} stream_reader;

typedef struct {
    int axes;
    size_t shape[MAX_AXES];
    float coefficient[MAX_AXES];
    float tick;
} stream_header;

INLINE float power_of_two(int exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The next 57 bits or more. Past the end they are zeros. */
INLINE uint64_t peek_bits(const stream_reader *in) {
    uint64_t byte = in->bit >> 3, word = 0;
    if (LIKELY(byte + 8 <= in->size))
        word = load_u64(in->bytes + byte);
    else
        for (uint64_t i = byte; i < in->size; i++) word |= (uint64_t)in->bytes[i] << 8 * (i - byte);
    return word >> (in->bit & 7);
}

INLINE int32_t to_signed(uint32_t number) { return (int32_t)((number >> 1) ^ (0u - (number & 1))); }

/* Takes a number of width 1 to 32 off `bits`. It has no branch, as the steps are unpredictable. */
INLINE int32_t take_number(stream_reader *in, uint64_t *bits) {
    uint32_t steps = *bits & 1, rises = steps & (uint32_t)(*bits >> 1);
    uint32_t spelled = rises | in->fell; /* whether the top bit is in the stream */
    uint32_t length = (in->width + steps) + spelled;
    uint32_t top = 1u << (in->width - 1);
    uint32_t number = ((uint32_t)(*bits >> (1 + steps)) | (top & (spelled - 1))) & (2 * top - 1);
    *bits >>= length;
    in->bit += length;
    in->fell = steps ^ rises;
    in->width += rises - in->fell;
    return to_signed(number);
}

INLINE bool start_run(stream_reader *in) {
    uint64_t bits = peek_bits(in);
    if ((uint32_t)bits == 0) return false;
    int z = __builtin_ctzll(bits);
    in->bit += (uint64_t)z + 1;
    in->run = ((uint64_t)1 << z) + (peek_bits(in) & (((uint64_t)1 << z) - 1));
    in->bit += (uint64_t)z;
    return true;
}

FUNCTION bool read_numbers(stream_reader *reader, int32_t *out, size_t count) {
    stream_reader in = *reader; /* a local copy stays in registers */
    int32_t *end = out + count;
    while (out < end) {
        /* Three numbers that start at width 3 to 16 fit in one load and meet no run. */
        while (in.width - 3 <= 13 && end - out >= 3 && (in.bit >> 3) + 8 <= in.size) {
            uint64_t bits = load_u64(in.bytes + (in.bit >> 3)) >> (in.bit & 7);
            out[0] = take_number(&in, &bits);
            out[1] = take_number(&in, &bits);
            out[2] = take_number(&in, &bits);
            out += 3;
        }
        if (out == end) break;
        if (in.width > 32) return false;
        if (in.width) {
            uint64_t bits = peek_bits(&in);
            *out++ = take_number(&in, &bits);
        } else {
            if (!in.run && !start_run(&in)) return false;
            size_t zeros = (size_t)MIN(in.run, (uint64_t)(end - out));
            memset(out, 0, zeros * sizeof *out);
            out += zeros;
            in.run -= zeros;
            in.width = in.run == 0;
            in.fell = 0;
        }
        if (in.bit > (uint64_t)in.size * 8) return false;
    }
    *reader = in;
    return true;
}

INLINE bool at_end(const stream_reader *in) { return (in->bit + 7) >> 3 == in->size; }

/* Reads the header, and checks that it describes the job's rows and columns. */
FUNCTION bool open_stream(const decode_job *job, stream_reader *in, stream_header *header) {
    if (job->size < 3 || job->bytes[0] != 'L' || job->bytes[1] != 0) return false;
    *in = (stream_reader){.bytes = job->bytes, .size = job->size, .bit = 21};
    in->width = job->bytes[2] & 31;
    if (in->width == 31) {
        in->width += (job->bytes[2] >> 5) & 1;
        in->bit++;
    }
    int32_t numbers[2 * MAX_AXES];
    if (!read_numbers(in, numbers, 2)) return false;
    if (numbers[0] < 1 || numbers[0] > MAX_AXES || numbers[1] < -20 || numbers[1] > 20) return false;
    header->axes = numbers[0];
    header->tick = power_of_two(numbers[1]);
    if (!read_numbers(in, numbers, 2 * (size_t)header->axes)) return false;
    size_t cols = 1;
    for (int k = 0; k < header->axes; k++) {
        int32_t length = numbers[2 * k], coefficient = numbers[2 * k + 1];
        if (length < 1 || coefficient < -256 || coefficient > 256) return false;
        header->shape[k] = (size_t)length;
        header->coefficient[k] = (float)coefficient / 256;
        if (k && __builtin_mul_overflow(cols, (size_t)length, &cols)) return false;
    }
    return header->shape[0] == job->rows && cols == job->cols;
}
