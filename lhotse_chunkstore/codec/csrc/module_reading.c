/* Kernel.read_step: from a key to an array, for a sound lossy record, with no Python between the checks. It does no
 * I/O, and asks its caller for each range of the file. It keeps no state, so each call starts afresh. */
#include "module.h"

#include "record.h"

/* NumPy's float32 and float64, by lcs_format.is_double. */
static PyObject *dtypes[2];

bool prepare_reading(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    dtypes[false] = numpy ? PyObject_CallMethod(numpy, "dtype", "s", "f4") : NULL;
    dtypes[true] = dtypes[false] ? PyObject_CallMethod(numpy, "dtype", "s", "f8") : NULL;
    Py_XDECREF(numpy);
    return dtypes[true] != NULL;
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

/* Finds the record's head, the window's part of its index, and the window's chunks, in the ranges that StoredArray
 * would read. Returns false if one is missing or unsound, and *record and *run must then not be used. */
static bool find_run(reading *state, lossy_record *record, lcs_run *run) {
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

/* Returns what `allocate` gives for `rows` rows of the record. */
static PyObject *allocate_rows(PyObject *allocate, const lossy_record *record, size_t rows) {
    PyObject *shape = PyTuple_New((Py_ssize_t)record->axes);
    for (size_t axis = 0; shape && axis < record->axes; axis++) {
        PyObject *length = PyLong_FromUnsignedLongLong(axis ? record->lengths[axis] : rows);
        if (!length || PyTuple_SetItem(shape, (Py_ssize_t)axis, length) != 0) Py_CLEAR(shape);
    }
    PyObject *array =
        shape ? PyObject_CallFunctionObjArgs(allocate, shape, dtypes[record->format.is_double], NULL) : NULL;
    Py_XDECREF(shape);
    return array;
}

/* Checks the run, and returns a new array with the window's rows. Returns NULL if a chunk is unsound or is of another
 * codec, or with an exception set. */
static PyObject *decode_window(const reading *state, const lossy_record *record, const lcs_run *run,
                               PyObject *allocate) {
    lcs_shape shape = record->shape;
    size_t first_row = (size_t)run->first * shape.chunk_rows, rows = state->stop - state->start;
    shape.rows = MIN(run->count * shape.chunk_rows, shape.rows - first_row);
    shape.chunk_rows = MIN(shape.chunk_rows, shape.rows);
    uint64_t item_size = record->format.is_double ? sizeof(double) : sizeof(float), row_size = shape.cols * item_size;
    if (shape.rows * row_size > (uint64_t)run->size * MAX_EXPANSION) return NULL;

    PyObject *array = allocate_rows(allocate, record, rows);
    Py_buffer out;
    if (!array || PyObject_GetBuffer(array, &out, PyBUF_WRITABLE) != 0) {
        Py_XDECREF(array);
        return NULL;
    }
    const lcs_kernel *kernel = kernel_in_use;
    bool done = (uint64_t)out.len == rows * row_size && (uintptr_t)out.buf % item_size == 0;
    Py_BEGIN_ALLOW_THREADS
        size_t bad_position;
        done = done && lcs_check(kernel, run, &bad_position) == LCS_OK;
        for (size_t position = 0; done && position < run->count; position++) {
            done = lcs_decodes(record->format, lcs_method(run, position));
        }
        done = done && lcs_decode_as(record->format, kernel, run, shape, state->start - first_row,
                                     state->stop - first_row, out.buf, &bad_position) == LCS_OK;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out);
    if (!done) Py_CLEAR(array);
    return array;
}

/* Reads the bytes in `fetched`, and writes only the array that it has allocated. */
PyObject *py_read_step(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t count) {
    enum {
        KEY,
        START,
        STOP,
        FETCHED,
        ALLOCATE,
        ARGUMENTS
    };
    if (count != ARGUMENTS || !PyDict_Check(args[FETCHED])) {
        return PyErr_Format(PyExc_TypeError, "read_step takes a key, two offsets, a dict and an allocator");
    }
    reading state = {.fetched = args[FETCHED]};
    lossy_record record;
    lcs_run run;
    bool found = find_window(&state, args[KEY], args[START], args[STOP]) && find_run(&state, &record, &run);
    PyObject *result = found ? decode_window(&state, &record, &run, args[ALLOCATE]) : state.wanted;
    if (PyErr_Occurred())
        Py_CLEAR(result);
    else if (!result)
        result = Py_NewRef(Py_None);
    return result;
}
