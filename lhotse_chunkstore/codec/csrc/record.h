/* Recognises the key and the head of a sound lossy record (docs/format.md). It says only yes or no. The Python in
 * ../../archive makes the same checks, reads every other record, and names what is wrong. */
#ifndef LCS_RECORD_H
#define LCS_RECORD_H

#include "chunks.h"

/* A read of this many bytes always covers a record's header and descriptor. */
#define HEAD_SIZE 2048
#define FOOTER_SIZE 8
#define KIND_ARRAY 1
#define MAX_ARRAY_AXES 32
#define MAX_ROW_VALUES ((1 << 28) - 1)
#define MAX_ARRAY_VALUES (((uint64_t)1 << 56) - 1)
/* A run decodes to at most this many times its size. */
#define MAX_EXPANSION (1 << 16)

/* These values are on disk. */
enum {
    CODEC_LILCOM = 1,
    CODEC_FUSED = 2,
    CODEC_RICE = 3
};

typedef struct {
    uint64_t offset, size, rows, tag;
} record_key;

typedef struct __attribute__((packed)) {
    char marker[4];
    uint8_t kind, flags;
    uint16_t descriptor_size;
    uint64_t offset, size, tag;
    uint32_t descriptor_checksum, checksum;
} record_header;

/* The lengths of the axes follow it, and then the name. */
typedef struct __attribute__((packed)) {
    char dtype[4];
    uint8_t codec;
    int8_t tick_power;
    uint8_t axes;
    uint32_t chunk_rows;
} record_descriptor;

typedef struct {
    lcs_format format;
    lcs_shape shape;
    size_t axes;
    uint64_t lengths[MAX_ARRAY_AXES];
    uint64_t index_at, chunks_at; /* from the start of the record */
} lossy_record;

/* Reads up to `most` lower-case hex digits and the character after them, from a string that ends in 0. Moves *text past
 * those, and returns whether there were at least `least` digits and then `end`. */
static inline bool take_hex(const char **text, int least, int most, char end, uint64_t *value) {
    int count = 0;
    for (*value = 0; count < most; count++, ++*text) {
        char digit = **text;
        if (!(digit >= '0' && digit <= '9') && !(digit >= 'a' && digit <= 'f')) break;
        *value = *value << 4 | (uint64_t)(digit <= '9' ? digit - '0' : digit - 'a' + 10);
    }
    return *(*text)++ == end && count >= least;
}

/* Reads `size` characters and the 0 after them. If it returns false, *key must not be used. */
static inline bool parse_key(const char *text, size_t size, record_key *key) {
    const char *end = text + size + 1;
    return take_hex(&text, 1, 11, '-', &key->offset) && take_hex(&text, 1, 9, '-', &key->size) &&
           take_hex(&text, 1, 9, '-', &key->rows) && take_hex(&text, 16, 16, 0, &key->tag) && text == end;
}

/* Reads a header and its descriptor from the `size` bytes of `head`. Returns the descriptor's size if both are sound,
 * lie within HEAD_SIZE, and are those of the array that the key names. Otherwise returns 0. */
static inline size_t check_header(const lcs_kernel *kernel, const uint8_t *head, size_t size, record_key key) {
    record_header header;
    if (size < sizeof header) return 0;
    memcpy(&header, head, sizeof header);
    bool sound = memcmp(header.marker, "\xf5REC", sizeof header.marker) == 0 && header.kind == KIND_ARRAY &&
                 header.flags == 0 && header.offset == key.offset && header.size == key.size && header.tag == key.tag &&
                 sizeof header + header.descriptor_size <= MIN(size, HEAD_SIZE) &&
                 header.checksum == lcs_crc32c(kernel, head, sizeof header - CHECKSUM_SIZE) &&
                 header.descriptor_checksum == lcs_crc32c(kernel, head + sizeof header, header.descriptor_size);
    return sound ? header.descriptor_size : 0;
}

/* Returns false unless a kernel decodes such an array straight into its dtype. *format must then not be used. */
static inline bool find_format(record_descriptor descriptor, lcs_format *format) {
    format->is_rice = descriptor.codec == CODEC_RICE;
    format->is_double = format->is_rice && memcmp(descriptor.dtype, "<f8", sizeof descriptor.dtype) == 0;
    format->tick_power = descriptor.tick_power;
    return (format->is_rice || descriptor.codec == CODEC_LILCOM || descriptor.codec == CODEC_FUSED) &&
           (format->is_double || memcmp(descriptor.dtype, "<f4", sizeof descriptor.dtype) == 0) &&
           abs(descriptor.tick_power) <= MAX_TICK_POWER;
}

/* Reads the `size` bytes of `head`, with no slack. Returns whether they start the record that the key names, and it is
 * one for find_format, has values, is within the limits, and has room for its index. If not, *record is anything. */
static inline bool parse_head(const lcs_kernel *kernel, const uint8_t *head, size_t size, record_key key,
                              lossy_record *record) {
    record_descriptor descriptor;
    size_t descriptor_size = check_header(kernel, head, size, key);
    if (descriptor_size < sizeof descriptor) return false;
    memcpy(&descriptor, head + sizeof(record_header), sizeof descriptor);
    record->axes = descriptor.axes;
    size_t lengths_size = record->axes * sizeof *record->lengths;
    if (record->axes == 0 || record->axes > MAX_ARRAY_AXES || descriptor_size < sizeof descriptor + lengths_size) {
        return false;
    }
    memcpy(record->lengths, head + sizeof(record_header) + sizeof descriptor, lengths_size);
    uint64_t rows = record->lengths[0], cols = 1, chunk_rows = descriptor.chunk_rows;
    for (size_t axis = 1; axis < record->axes; axis++) {
        if (__builtin_mul_overflow(cols, record->lengths[axis], &cols)) return false;
    }
    if (rows != key.rows || rows == 0 || cols == 0 || cols > MAX_ROW_VALUES || rows * cols > MAX_ARRAY_VALUES ||
        rows > SIZE_MAX || chunk_rows == 0 || chunk_rows * cols > MAX_CHUNK_VALUES) {
        return false;
    }
    record->shape = (lcs_shape){(size_t)rows, (size_t)cols, (size_t)MIN(chunk_rows, rows)};
    uint64_t chunks = lcs_chunk_count(record->shape);
    record->index_at = sizeof(record_header) + descriptor_size;
    record->chunks_at = record->index_at + (chunks + 1) * INDEX_ENTRY_SIZE;
    return record->chunks_at + chunks * CHUNK_OVERHEAD + FOOTER_SIZE <= key.size &&
           find_format(descriptor, &record->format);
}

#endif
