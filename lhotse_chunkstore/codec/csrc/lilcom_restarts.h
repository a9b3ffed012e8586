/* Restart tables (docs/internals/format.md), which let the lanes share one long stream. Compiled into every kernel. */

/* An entry as it is on disk. */
typedef struct {
    uint16_t bits;  /* that the segment takes: at most 34 for each of its SEGMENT_CODES numbers, so they fit */
    uint16_t state; /* of the reader after it */
} restart;
_Static_assert(sizeof(restart) == RESTART_ENTRY_SIZE, "a restart is copied to and from the table");

/* Fixed by the format. Inside a zero run, the state is IN_ZERO_RUN plus the zeros left, as far as they fit below that
 * bit. Otherwise it is the width, in the 6 bits that MAX_WIDTH needs, with `fell` above it. */
#define IN_ZERO_RUN 0x8000
#define FELL_SHIFT 6
#define STATE_WIDTH_MASK ((1 << FELL_SHIFT) - 1)

/* Reads exactly entry `segment` of the table. */
INLINE restart restart_at(const uint8_t *table, size_t segment) {
    restart entry;
    memcpy(&entry, table + segment * RESTART_ENTRY_SIZE, RESTART_ENTRY_SIZE);
    return entry;
}

/* Moves a reader from the start of a segment to where its entry says that it ends. Reads none of the stream's bytes,
 * and checks nothing. */
INLINE void resume(stream_reader *in, restart entry) {
    bool in_zero_run = entry.state & IN_ZERO_RUN;
    in->bit += entry.bits;
    in->zeros_left = in_zero_run ? entry.state - IN_ZERO_RUN : 0;
    in->width = in_zero_run ? 0 : entry.state & STATE_WIDTH_MASK;
    in->fell = in_zero_run ? 0 : (entry.state >> FELL_SHIFT) & 1;
}

/* A table of four 16-bit fields in one word, indexed by a stream's next two bits. If the first of them is 0 the width
 * stays the same, whatever the second is. */
#define STEP_TABLE(same, narrower, wider) \
    ((uint64_t)(same) | (uint64_t)(narrower) << 16 | (uint64_t)(same) << 32 | (uint64_t)(wider) << 48)
/* One such field, as a low byte and a high byte. */
#define BYTE_PAIR(low, high) ((low) | (high) << 8)

/* A refill adds whole bytes while they fit in 63 bits, so it leaves at least 7 bytes. */
#define REFILL_SIZE 7
#define REFILL_BITS (8 * REFILL_SIZE)
/* That is one bit fewer than three numbers from TRIPLE_MAX_WIDTH may take. */
#define SKIP_MAX_WIDTH (TRIPLE_MAX_WIDTH - 1)

/* Advances `in` over at most `count` numbers, in threes, and returns how many are left. It stops when the width leaves
 * [TRIPLE_MIN_WIDTH, SKIP_MAX_WIDTH], or before a load would pass the end of the stream, so it needs no slack.
 *
 * Only the lengths matter, and each waits for the one before, so this is built for a short chain. A look-up in a table
 * is one shift, and nothing masks off the fields above the wanted one. So only the low bytes of `length`, `held`,
 * `width` and `fell_shift` are meaningful. Each `& 63` keeps a shift count in range. */
INLINE size_t skip_triples(stream_reader *in, size_t count) {
    /* A number's length less its width: the 1 or 2 bits of its step, less 1 if its top bit is implied. The high bytes
     * apply after a fall, when the top bit is always stored. */
    const uint64_t extra_lengths = STEP_TABLE(BYTE_PAIR(0, 1), BYTE_PAIR(1, 2), BYTE_PAIR(2, 2));
    const uint64_t width_changes = STEP_TABLE(0, (uint8_t)-1, 1);
    /* After a fall, a shift by 8 brings down those high bytes. */
    const uint64_t fell_shifts = STEP_TABLE(0, 8, 0);

    /* `bits` starts with the `held` unread bits that come before byte `next_byte`. */
    size_t next_byte = (size_t)(in->bit / 8) + REFILL_SIZE;
    if (next_byte + WORD_SIZE > in->size) return count;
    uint64_t bits = load_word(in->bytes + next_byte - REFILL_SIZE) >> (in->bit % 8);
    uint64_t held = REFILL_BITS - in->bit % 8;
    uint64_t width = in->width;
    uint64_t fell_shift = 8 * in->fell;
    while (count >= 3 && (uint8_t)(width - TRIPLE_MIN_WIDTH) <= SKIP_MAX_WIDTH - TRIPLE_MIN_WIDTH &&
           next_byte + WORD_SIZE <= in->size) {
        bits |= load_word(in->bytes + next_byte) << (held & 63);
        next_byte += (~held & 63) / 8; /* the whole bytes in 63 - held bits */
        held |= REFILL_BITS;           /* adds their bits */
#pragma GCC unroll 3
        for (int k = 0; k < 3; k++) {
            uint64_t field_shift = bits << 4; /* once masked, 16 times the next two bits */
            uint64_t length = width + (extra_lengths >> (fell_shift & 63) >> (field_shift & 63));
            bits >>= length & 63;
            held -= length;
            width += width_changes >> (field_shift & 63);
            fell_shift = fell_shifts >> (field_shift & 63);
        }
        count -= 3;
    }
    in->bit = 8 * (uint64_t)next_byte - (held & 63);
    in->width = (uint8_t)width;
    in->fell = (fell_shift / 8) & 1;
    return count;
}

/* How many numbers skip_numbers reads the slow way before it tries skip_triples again: many inside a zero run, where
 * they are cheap, and otherwise few. */
#define SLOW_ZEROS 32
#define SLOW_NUMBERS 2

/* Advances `in` over `count` numbers. Needs no slack. Returns false if the stream is invalid or ends first, and `in`
 * has then passed only some of them. */
INLINE bool skip_numbers(stream_reader *in, size_t count) {
    for (;;) {
        count = skip_triples(in, count);
        if (count == 0) return true;
        int32_t unused[SLOW_ZEROS];
        size_t most = in->zeros_left ? SLOW_ZEROS : SLOW_NUMBERS;
        size_t slow_count = MIN(count, most);
        if (!read_numbers(in, unused, slow_count)) return false;
        count -= slow_count;
    }
}

/* lcs_kernel.find_restarts; kernel.h has the contract. */
FUNCTION bool find_restarts(const decode_job *job, uint8_t *table) {
    stream_reader in;
    stream_header header;
    if (!open_stream(job, &in, &header)) return false;
    for (size_t segment = 0; segment < restart_entries(job->rows * job->cols); segment++) {
        uint64_t first_bit = in.bit;
        if (!skip_numbers(&in, SEGMENT_CODES)) return false;
        uint64_t state;
        if (in.zeros_left) {
            state = IN_ZERO_RUN + MIN(in.zeros_left, IN_ZERO_RUN - 1);
        } else {
            state = in.width | (in.fell << FELL_SHIFT);
        }
        restart entry = {(uint16_t)(in.bit - first_bit), (uint16_t)state};
        memcpy(table + segment * RESTART_ENTRY_SIZE, &entry, RESTART_ENTRY_SIZE);
    }
    return true;
}

/* MAX_SEGMENTS is how many segments are read at once: one in each lane. */
#ifdef LANES
#define MAX_SEGMENTS LANES
/* lilcom_lanes.h has this, with its contract. */
FUNCTION bool read_segments(stream_reader *in, const uint8_t *table, size_t count, int32_t *out);
#else
#define MAX_SEGMENTS 1
/* With no lanes it always declines, and touches nothing. */
INLINE bool read_segments(stream_reader *in, const uint8_t *table, size_t count, int32_t *out) {
    (void)in;
    (void)table;
    (void)count;
    (void)out;
    return false;
}
#endif

/* The most codes that next_codes reads beyond a request. */
#define READ_AHEAD (MAX_SEGMENTS * SEGMENT_CODES)

/* Hands out a stream's codes in order, reading ahead in whole segments where there is a table. */
typedef struct {
    stream_reader in;     /* with any entries, LANE_SLACK bytes must be readable after its stream */
    const uint8_t *table; /* `entries` entries */
    size_t entries;
    size_t read, total; /* codes taken from the stream so far, and wanted in all */
    int32_t *buffer;    /* room for the largest request and READ_AHEAD more */
    size_t from, to;    /* what it holds that was not handed out yet */
} code_supply;

/* Returns the next `count` codes, which stay valid in supply->buffer until the next call. The requests must not add up
 * to more than supply->total. Reads the stream and the table. Returns NULL if the stream is invalid or ends first, and
 * the supply is then of no further use. */
INLINE const int32_t *next_codes(code_supply *supply, size_t count) {
    if (supply->to - supply->from < count) {
        memmove(supply->buffer, supply->buffer + supply->from, (supply->to - supply->from) * sizeof(int32_t));
        supply->to -= supply->from;
        supply->from = 0;
    }
    while (supply->to - supply->from < count) {
        /* Whole segments while they have an entry and all their codes are wanted; after that, just what is missing. */
        size_t segment = supply->read / SEGMENT_CODES;
        size_t whole_segments = MIN(supply->entries, supply->total / SEGMENT_CODES);
        size_t segments = segment < whole_segments ? MIN(whole_segments - segment, MAX_SEGMENTS) : 0;
        size_t length = segments ? segments * SEGMENT_CODES : count - supply->to;
        bool read_in_lanes = false;
        if (segments > 1) {
            const uint8_t *entries = supply->table + segment * RESTART_ENTRY_SIZE;
            read_in_lanes = read_segments(&supply->in, entries, segments, supply->buffer + supply->to);
        }
        if (!read_in_lanes && !read_numbers(&supply->in, supply->buffer + supply->to, length)) return NULL;
        supply->to += length;
        supply->read += length;
    }
    supply->from += count;
    return supply->buffer + supply->from - count;
}
