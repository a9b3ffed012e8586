/* Restart tables (docs/format.md), which let the lanes share one long stream. Compiled into every kernel. */

typedef struct {
    uint16_t bits;  /* that the segment takes */
    uint16_t state; /* of the reader after it */
} restart;

#define IN_RUN 0x8000
#define FELL_SHIFT 6

INLINE restart restart_at(const uint8_t *table, size_t segment) {
    restart entry;
    memcpy(&entry, table + segment * RESTART_ENTRY, RESTART_ENTRY);
    return entry;
}

INLINE void resume(stream_reader *in, restart entry) {
    bool in_run = entry.state & IN_RUN;
    in->bit += entry.bits;
    in->run = in_run ? entry.state - IN_RUN : 0;
    in->width = in_run ? 0 : entry.state & ((1 << FELL_SHIFT) - 1);
    in->fell = in_run ? 0 : entry.state >> FELL_SHIFT & 1;
}

/* Passes over numbers in threes while their width is 3 to 15, and returns how many are left.
 * Only their lengths matter, and each waits for the one before, so this is built for a short chain:
 * a step's two bits pick a 16-bit field from a constant, and only low bytes are meaningful. */
INLINE size_t skip_ordinary(stream_reader *in, size_t count) {
    const uint64_t beyond_width = 0x0202010002010100; /* a field's high byte applies after a fall */
    const uint64_t width_change = 0x0001000000FF0000, falls = 0x0000000000080000;
    size_t byte = (size_t)(in->bit >> 3) + 7;
    if (byte + 8 > in->size) return count;
    uint64_t bits = load_u64(in->bytes + byte - 7) >> (in->bit & 7), held = 56 - (in->bit & 7);
    uint64_t width = in->width, fell = 8 * in->fell;
    for (; count >= 3 && (uint8_t)(width - 3) <= 12 && byte + 8 <= in->size; count -= 3) {
        bits |= load_u64(in->bytes + byte) << (held & 63);
        byte += (~held & 63) >> 3;
        held |= 56;
#pragma GCC unroll 3
        for (int k = 0; k < 3; k++) {
            uint64_t field = bits << 4, length = width + (beyond_width >> (fell & 63) >> (field & 63));
            bits >>= length & 63;
            held -= length;
            width += width_change >> (field & 63);
            fell = falls >> (field & 63);
        }
    }
    in->bit = 8 * (uint64_t)byte - (held & 63), in->width = (uint8_t)width, in->fell = fell >> 3 & 1;
    return count;
}

INLINE bool skip_numbers(stream_reader *in, size_t count) {
    while ((count = skip_ordinary(in, count))) {
        int32_t unused[32];
        size_t few = MIN(count, in->run ? 32 : 2);
        if (!read_numbers(in, unused, few)) return false;
        count -= few;
    }
    return true;
}

FUNCTION bool find_restarts(const decode_job *job, uint8_t *table) {
    stream_reader in;
    stream_header header;
    if (!open_stream(job, &in, &header)) return false;
    for (size_t segment = 0; segment < restart_entries(job->rows * job->cols); segment++) {
        uint64_t before = in.bit;
        if (!skip_numbers(&in, SEGMENT)) return false;
        uint64_t state = in.run ? IN_RUN + MIN(in.run, IN_RUN - 1) : in.width | in.fell << FELL_SHIFT;
        restart entry = {(uint16_t)(in.bit - before), (uint16_t)state};
        memcpy(table + segment * RESTART_ENTRY, &entry, RESTART_ENTRY);
    }
    return true;
}

#ifdef LANES
#define MOST_SEGMENTS LANES
FUNCTION bool read_segments(stream_reader *in, const uint8_t *table, size_t count, int32_t *out);
#else
#define MOST_SEGMENTS 1
INLINE bool read_segments(stream_reader *in, const uint8_t *table, size_t count, int32_t *out) {
    return (void)in, (void)table, (void)count, (void)out, false;
}
#endif

/* Hands out a stream's codes in order, reading ahead in whole segments where there is a table. */
typedef struct {
    stream_reader in;
    const uint8_t *table;
    size_t entries;
    size_t read, total; /* codes taken from the stream so far, and wanted in all */
    int32_t *buffer;    /* room for the largest request and READ_AHEAD more */
    size_t from, to;    /* what it holds that was not handed out yet */
} code_supply;

#define READ_AHEAD (MOST_SEGMENTS * SEGMENT)

/* NULL if the stream is invalid. */
INLINE const int32_t *next_codes(code_supply *s, size_t count) {
    if (s->to - s->from < count) {
        memmove(s->buffer, s->buffer + s->from, (s->to - s->from) * sizeof(int32_t));
        s->to -= s->from, s->from = 0;
    }
    while (s->to - s->from < count) {
        size_t segment = s->read / SEGMENT, limit = MIN(s->entries, s->total / SEGMENT);
        size_t segments = segment < limit ? MIN(limit - segment, MOST_SEGMENTS) : 0;
        size_t length = segments ? segments * SEGMENT : count - s->to;
        bool shared = segments > 1 && read_segments(&s->in, s->table + segment * RESTART_ENTRY, segments, s->buffer + s->to);
        if (!shared && !read_numbers(&s->in, s->buffer + s->to, length)) return NULL;
        s->to += length, s->read += length;
    }
    s->from += count;
    return s->buffer + s->from - count;
}
