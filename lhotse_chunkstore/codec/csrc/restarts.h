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

FUNCTION bool find_restarts(const decode_job *job, uint8_t *table) {
    stream_reader in;
    stream_header header;
    if (!open_stream(job, &in, &header)) return false;
    for (size_t segment = 0; segment < restart_entries(job->rows * job->cols); segment++) {
        int32_t codes[SEGMENT];
        uint64_t before = in.bit;
        if (!read_numbers(&in, codes, SEGMENT)) return false;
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
