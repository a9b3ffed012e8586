/* The record reader: from a key to an array, for an intact record, with no Python between the checks. It does no I/O,
 * and asks its caller for each range of the file. It keeps no state, so each call starts afresh. */
#include "module.h"

/* ---- Recognising a key and a record's head (docs/internals/format.md) ----
 *
 * This says only yes or no. The Python in ../../archive makes the same checks, reads every other record, and names
 * what is wrong. */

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
    CODEC_LOSSLESS = 0,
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

/* The little-endian dtypes, as a descriptor spells them. */
static struct {
    char spelling[sizeof(((record_descriptor *)0)->dtype) + 1];
    size_t item_size;
    PyObject *object; /* NumPy's, which prepare_reading looks up */
} dtypes[] = {
    {"<f4", 4, NULL}, {"<f8", 8, NULL}, {"<f2", 2, NULL}, {"<i2", 2, NULL},   {"<i4", 4, NULL},
    {"<i8", 8, NULL}, {"<u2", 2, NULL}, {"<u4", 4, NULL}, {"<u8", 8, NULL},   {"|i1", 1, NULL},
    {"|u1", 1, NULL}, {"|b1", 1, NULL}, {"<c8", 8, NULL}, {"<c16", 16, NULL},
};

/* Positions in `dtypes`. */
enum {
    DTYPE_FLOAT,
    DTYPE_DOUBLE,
    DTYPE_COUNT = sizeof dtypes / sizeof *dtypes
};

typedef struct {
    size_t dtype; /* a position in `dtypes` */
    bool is_lossless;
    lcs_format format; /* of a lossy record */
    lcs_shape shape;
    size_t axes;
    uint64_t lengths[MAX_ARRAY_AXES];
    uint64_t index_at, chunks_at; /* from the start of the record */
} known_record;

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

/* Reads a header and its descriptor from the `size` bytes of `head`. Returns the descriptor's size if both are intact,
 * lie within HEAD_SIZE, and are those of the array that the key names. Otherwise returns 0. */
static inline size_t check_header(const lcs_kernel *kernel, const uint8_t *head, size_t size, record_key key) {
    record_header header;
    if (size < sizeof header) return 0;
    memcpy(&header, head, sizeof header);
    bool intact = memcmp(header.marker, "\xf5REC", sizeof header.marker) == 0 && header.kind == KIND_ARRAY &&
                  header.flags == 0 && header.offset == key.offset && header.size == key.size &&
                  header.tag == key.tag && sizeof header + header.descriptor_size <= MIN(size, HEAD_SIZE) &&
                  header.checksum == lcs_crc32c(kernel, head, sizeof header - CHECKSUM_SIZE) &&
                  header.descriptor_checksum == lcs_crc32c(kernel, head + sizeof header, header.descriptor_size);
    return intact ? header.descriptor_size : 0;
}

/* Sets the record's dtype and codec. Returns false unless its chunks decode straight into its dtype. */
static inline bool find_format(record_descriptor descriptor, known_record *record) {
    size_t dtype = 0;
    while (dtype < DTYPE_COUNT && memcmp(descriptor.dtype, dtypes[dtype].spelling, sizeof descriptor.dtype)) dtype++;
    bool is_rice = descriptor.codec == CODEC_RICE;
    record->dtype = dtype;
    record->is_lossless = descriptor.codec == CODEC_LOSSLESS;
    record->format = (lcs_format){is_rice, dtype == DTYPE_DOUBLE, descriptor.tick_power};
    if (record->is_lossless) return dtype < DTYPE_COUNT;
    return (is_rice || descriptor.codec == CODEC_LILCOM || descriptor.codec == CODEC_FUSED) &&
           (dtype == DTYPE_FLOAT || (is_rice && dtype == DTYPE_DOUBLE)) && abs(descriptor.tick_power) <= MAX_TICK_POWER;
}

/* Reads the `size` bytes of `head`, with no slack. Returns whether they start the record that the key names, and it is
 * one for find_format, has values, is within the limits, and has room for its index. If not, *record is anything. */
static inline bool parse_head(const lcs_kernel *kernel, const uint8_t *head, size_t size, record_key key,
                              known_record *record) {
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
    return record->chunks_at + chunks * CHUNK_OVERHEAD + FOOTER_SIZE <= key.size && find_format(descriptor, record);
}

/* ---- Reading the record ---- */

/* numpy.empty */
static PyObject *numpy_empty;

bool prepare_reading(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    bool found = numpy && (numpy_empty = PyObject_GetAttrString(numpy, "empty"));
    for (size_t k = 0; found && k < DTYPE_COUNT; k++) {
        found = (dtypes[k].object = PyObject_CallMethod(numpy, "dtype", "s", dtypes[k].spelling));
    }
    Py_XDECREF(numpy);
    return found;
}

/* A read in progress. */
typedef struct {
    PyObject *fetched; /* the caller's dict, which keeps its bytes alive and is not changed during the call */
    record_key key;
    size_t start, stop;
    const uint8_t *head; /* `head_size` bytes from the start of the record */
    size_t head_size;
    PyObject *wanted; /* the range to ask for, if one was missing */
} reading;

/* Returns `count` bytes from `at` in the record. Returns NULL if they have not been fetched, and sets state->wanted; or
 * if the file gave fewer; or with an exception set. */
static const uint8_t *find_bytes(reading *state, uint64_t at, uint64_t count) {
    if (state->head && at + count <= state->head_size) return state->head + at;
    PyObject *range = Py_BuildValue("KK", (unsigned long long)(state->key.offset + at), (unsigned long long)count);
    PyObject *bytes = range ? PyDict_GetItemWithError(state->fetched, range) : NULL;
    if (!bytes) {
        state->wanted = range;
        return NULL;
    }
    Py_DECREF(range);
    bool complete = PyBytes_Check(bytes) && (uint64_t)PyBytes_GET_SIZE(bytes) == count;
    return complete ? (const uint8_t *)PyBytes_AS_STRING(bytes) : NULL;
}

/* Sets the key and the window in *state. Returns false unless the key is well formed and the slice has rows. An
 * exception may then be set. */
static bool find_window(reading *state, PyObject *key, PyObject *start, PyObject *stop) {
    if (!PyUnicode_Check(key) || !PyUnicode_IS_ASCII(key)) return false;
    if (!parse_key(PyUnicode_DATA(key), (size_t)PyUnicode_GET_LENGTH(key), &state->key)) return false;
    PyObject *slice = PySlice_New(start, stop, NULL);
    Py_ssize_t low, high, step;
    bool unpacked = slice && PySlice_Unpack(slice, &low, &high, &step) == 0;
    Py_XDECREF(slice);
    if (!unpacked || state->key.rows > (uint64_t)PY_SSIZE_T_MAX) return false;
    Py_ssize_t rows = PySlice_AdjustIndices((Py_ssize_t)state->key.rows, &low, &high, step);
    state->start = (size_t)low;
    state->stop = (size_t)high;
    return rows > 0;
}

/* Finds the record's head, the window's part of its index, and the window's chunks, in the ranges that Python
 * would read. Returns false if one is missing or damaged, and *record and *run must then not be used. */
static bool find_run(reading *state, known_record *record, lcs_run *run) {
    record_key key = state->key;
    bool whole = state->stop - state->start + 1 >= key.rows;
    uint64_t head_size = whole ? key.size : MIN(key.size, HEAD_SIZE);
    state->head = find_bytes(state, 0, head_size);
    state->head_size = (size_t)head_size;
    if (!state->head || !parse_head(kernel_in_use, state->head, state->head_size, key, record)) return false;

    size_t first = state->start / record->shape.chunk_rows;
    *run = (lcs_run){.count = (state->stop - 1) / record->shape.chunk_rows + 1 - first, .tag = key.tag, .first = first};
    run->index = find_bytes(state, record->index_at + (uint64_t)first * INDEX_ENTRY_SIZE,
                            ((uint64_t)run->count + 1) * INDEX_ENTRY_SIZE);
    if (!run->index) return false;
    uint64_t low = index_entry(run, 0), high = index_entry(run, run->count);
    if (low >= high || high > key.size - FOOTER_SIZE - record->chunks_at) return false;
    _Static_assert(LANE_SLACK <= FOOTER_SIZE, "the slack must stay inside the record");
    run->data = find_bytes(state, record->chunks_at + low, high - low + LANE_SLACK);
    run->size = (size_t)(high - low + LANE_SLACK);
    return run->data != NULL;
}

/* Returns what `allocate` gives for `rows` rows of the record, and takes its buffer into *out, for the caller to
 * release. Returns NULL, and holds no buffer, if that is not aligned or of their size, or with an exception set. */
static PyObject *allocate_rows(PyObject *allocate, const known_record *record, size_t rows, Py_buffer *out) {
    PyObject *shape = PyTuple_New((Py_ssize_t)record->axes);
    for (size_t axis = 0; shape && axis < record->axes; axis++) {
        PyObject *length = PyLong_FromUnsignedLongLong(axis ? record->lengths[axis] : rows);
        if (!length || PyTuple_SetItem(shape, (Py_ssize_t)axis, length) != 0) Py_CLEAR(shape);
    }
    PyObject *array = shape ? PyObject_CallFunctionObjArgs(allocate, shape, dtypes[record->dtype].object, NULL) : NULL;
    Py_XDECREF(shape);
    if (!array || PyObject_GetBuffer(array, out, PyBUF_WRITABLE) != 0) {
        Py_XDECREF(array);
        return NULL;
    }
    uint64_t item_size = dtypes[record->dtype].item_size;
    if ((uint64_t)out->len != item_size * rows * record->shape.cols || (uintptr_t)out->buf % item_size != 0) {
        PyBuffer_Release(out);
        Py_CLEAR(array);
    }
    return array;
}

/* Some rows of a run, on their way into an array. */
typedef struct {
    const known_record *record;
    const lcs_run *run;
    lcs_shape shape;    /* of the run */
    size_t start, stop; /* from the run's first row */
    PyObject *array;
    Py_buffer out; /* the array's */
} window;

/* Checks the run of a lossy record, and decodes the rows. Returns false if a chunk is damaged or of another codec. */
static bool fill_lossy(const window *rows) {
    const lcs_kernel *kernel = kernel_in_use;
    lcs_format format = rows->record->format;
    bool done;
    Py_BEGIN_ALLOW_THREADS
        size_t bad_position;
        done = lcs_check(kernel, rows->run, &bad_position) == LCS_OK;
        for (size_t position = 0; done && position < rows->run->count; position++) {
            done = lcs_decodes(format, lcs_method(rows->run, position));
        }
        done = done && lcs_decode_as(format, kernel, rows->run, rows->shape, rows->start, rows->stop, rows->out.buf,
                                     &bad_position) == LCS_OK;
    Py_END_ALLOW_THREADS
    return done;
}

/* Has `decode_exact` fill `values` from the chunk at `position` of a run that passed lcs_check. Returns whether it
 * did. If not, an exception may be set. */
static bool call_decoder(PyObject *decode_exact, const lcs_run *run, size_t position, PyObject *values) {
    size_t start = chunk_start(run, position) + METHOD_SIZE;
    PyObject *result = PyObject_CallFunction(decode_exact, "iy#O", lcs_method(run, position), run->data + start,
                                             (Py_ssize_t)(checksum_start(run, position) - start), values);
    bool done = result == Py_True;
    Py_XDECREF(result);
    return done;
}

/* Decodes the part of the window that is in one exact chunk. Returns as call_decoder does. */
static bool fill_from_chunk(const window *rows, size_t position, PyObject *decode_exact) {
    size_t first = position * rows->shape.chunk_rows, end = MIN(first + rows->shape.chunk_rows, rows->shape.rows);
    size_t start = MAX(first, rows->start), stop = MIN(end, rows->stop);
    Py_buffer whole;
    bool is_inside = start == first && stop == end;
    PyObject *values = is_inside ? PySequence_GetSlice(rows->array, (Py_ssize_t)(start - rows->start),
                                                       (Py_ssize_t)(stop - rows->start))
                                 : allocate_rows(numpy_empty, rows->record, end - first, &whole);
    if (!values) return false;
    bool done = call_decoder(decode_exact, rows->run, position, values);
    if (!is_inside) {
        size_t row_size = rows->shape.cols * dtypes[rows->record->dtype].item_size;
        uint8_t *to = (uint8_t *)rows->out.buf + (start - rows->start) * row_size;
        if (done) memcpy(to, (uint8_t *)whole.buf + (start - first) * row_size, (stop - start) * row_size);
        PyBuffer_Release(&whole);
    }
    Py_DECREF(values);
    return done;
}

/* Is fill_lossy for a lossless record. An exception may be set. */
static bool fill_lossless(const window *rows, PyObject *decode_exact) {
    const lcs_kernel *kernel = kernel_in_use;
    bool done;
    Py_BEGIN_ALLOW_THREADS
        size_t bad_position;
        done = lcs_check(kernel, rows->run, &bad_position) == LCS_OK;
    Py_END_ALLOW_THREADS
    for (size_t position = 0; done && position < rows->run->count; position++) {
        done = fill_from_chunk(rows, position, decode_exact);
    }
    return done;
}

/* Checks the run, and returns a new array with the window's rows. Returns NULL if a chunk is damaged or is of another
 * codec, or with an exception set. */
static PyObject *decode_window(const reading *state, const known_record *record, const lcs_run *run, PyObject *allocate,
                               PyObject *decode_exact) {
    lcs_shape shape = record->shape;
    size_t first_row = (size_t)run->first * shape.chunk_rows;
    shape.rows = MIN(run->count * shape.chunk_rows, shape.rows - first_row);
    shape.chunk_rows = MIN(shape.chunk_rows, shape.rows);
    uint64_t row_size = (uint64_t)shape.cols * dtypes[record->dtype].item_size;
    if (shape.rows * row_size > (uint64_t)run->size * MAX_EXPANSION) return NULL;

    window rows = {record, run, shape, .start = state->start - first_row, .stop = state->stop - first_row};
    rows.array = allocate_rows(allocate, record, rows.stop - rows.start, &rows.out);
    if (!rows.array) return NULL;
    bool done = record->is_lossless ? fill_lossless(&rows, decode_exact) : fill_lossy(&rows);
    PyBuffer_Release(&rows.out);
    if (!done) Py_CLEAR(rows.array);
    return rows.array;
}

/* The arguments of py_next_range, and the two more of py_read_step. */
enum {
    KEY,
    START,
    STOP,
    FETCHED,
    ALLOCATE,
    DECODE_EXACT
};

PyObject *py_next_range(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t count) {
    if (count != FETCHED + 1 || !PyDict_Check(args[FETCHED])) {
        return PyErr_Format(PyExc_TypeError, "next_range takes a key, two offsets and a dict");
    }
    reading state = {.fetched = args[FETCHED]};
    known_record record;
    lcs_run run;
    if (find_window(&state, args[KEY], args[START], args[STOP]) && find_run(&state, &record, &run)) Py_RETURN_NONE;
    if (PyErr_Occurred()) {
        Py_XDECREF(state.wanted);
        return NULL;
    }
    return state.wanted ? state.wanted : Py_NewRef(Py_NotImplemented);
}

PyObject *py_read_step(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t count) {
    if (count != DECODE_EXACT + 1 || !PyDict_Check(args[FETCHED])) {
        return PyErr_Format(PyExc_TypeError, "read_step takes a key, two offsets, a dict and two functions");
    }
    reading state = {.fetched = args[FETCHED]};
    known_record record;
    lcs_run run;
    bool found = find_window(&state, args[KEY], args[START], args[STOP]) && find_run(&state, &record, &run);
    PyObject *result = found ? decode_window(&state, &record, &run, args[ALLOCATE], args[DECODE_EXACT]) : state.wanted;
    if (PyErr_Occurred())
        Py_CLEAR(result);
    else if (!result)
        result = Py_NewRef(Py_None);
    return result;
}
