/* The Python binding for what a batch needs beyond archives: loose streams, and mixing. module.h has the rules. */
#include "module.h"

/* A list of tuples from Python, as C structs. Each item may hold two buffers. */
typedef struct {
    PyObject *items;    /* a tuple, so that no other thread can change it */
    size_t count;       /* of its items */
    Py_buffer *buffers; /* two for each item, and zeroed until they are taken */
    void *structs;      /* one for each item */
} item_list;

/* Returns false with an exception set if it fails. Call close_list either way. */
static bool open_list(PyObject *sequence, size_t struct_size, item_list *list) {
    *list = (item_list){.items = PySequence_Tuple(sequence)};
    if (!list->items) return false;
    list->count = (size_t)PyTuple_GET_SIZE(list->items);
    list->buffers = PyMem_Calloc(2 * list->count, sizeof(Py_buffer));
    list->structs = PyMem_Calloc(list->count, struct_size);
    if (list->buffers && list->structs) return true;
    PyErr_NoMemory();
    return false;
}

static void close_list(item_list *list) {
    for (size_t k = 0; list->buffers && k < 2 * list->count; k++) PyBuffer_Release(&list->buffers[k]);
    PyMem_Free(list->buffers);
    PyMem_Free(list->structs);
    Py_XDECREF(list->items);
}

/* Raises and returns false unless the buffer, which it does not read, is whole aligned floats. */
static bool require_float_buffer(const Py_buffer *buffer) {
    return require_array(buffer, (size_t)buffer->len / sizeof(float), 1, sizeof(float));
}

/* Reads the header at the start of `stream`, any contiguous buffer. */
PyObject *py_stream_header(PyObject *Py_UNUSED(self), PyObject *stream) {
    Py_buffer data;
    if (PyObject_GetBuffer(stream, &data, PyBUF_SIMPLE) != 0) return NULL;
    stream_header header;
    bool valid = kernel_in_use->read_header(data.buf, (size_t)data.len, &header);
    PyBuffer_Release(&data);
    if (!valid) return PyErr_Format(PyExc_ValueError, "it has no valid lilcom header");
    PyObject *shape = PyTuple_New(header.axes), *coefficients = PyTuple_New(header.axes);
    for (int axis = 0; shape && coefficients && axis < header.axes; axis++) {
        PyTuple_SET_ITEM(shape, axis, PyLong_FromSize_t(header.shape[axis]));
        PyTuple_SET_ITEM(coefficients, axis, PyLong_FromDouble(header.coefficient[axis] * COEFFICIENT_SCALE));
    }
    PyObject *result = PyErr_Occurred() ? NULL : Py_BuildValue("iOO", ilogbf(header.tick), shape, coefficients);
    Py_XDECREF(shape);
    Py_XDECREF(coefficients);
    return result;
}

typedef struct {
    decode_job job;
    float peak;
} loose_stream;

/* Fills in *stream from the tuple `item`, and takes its two `buffers`. Raises and returns false if it is wrong. */
static bool parse_stream(PyObject *item, Py_ssize_t cols, bool fused, Py_buffer *buffers, loose_stream *stream) {
    Py_buffer *bytes = &buffers[0], *out = &buffers[1];
    Py_ssize_t rows, start, stop;
    if (!PyArg_ParseTuple(item, "y*nnnw*", bytes, &rows, &start, &stop, out)) return false;
    stream->job = (decode_job){
        .bytes = bytes->buf,
        .size = (size_t)bytes->len,
        .rows = (size_t)rows,
        .cols = (size_t)cols,
        .start = (size_t)start,
        .stop = (size_t)stop,
        .out = out->buf,
        .fused = fused,
        .peak = &stream->peak,
    };
    return require(0 < rows && rows <= INT32_MAX && 0 < cols && cols <= INT32_MAX, "the shape is out of range") &&
           require(0 <= start && start <= stop && stop <= rows, "the rows are out of range") &&
           require_array(out, (size_t)(stop - start), (size_t)cols, sizeof(float));
}

/* Decodes `count` streams that parse_stream has filled in, and lists their peaks. */
static PyObject *decode_parsed(loose_stream *streams, size_t count) {
    decode_job **jobs = PyMem_Calloc(count, sizeof *jobs);
    if (!jobs) return PyErr_NoMemory();
    for (size_t k = 0; k < count; k++) jobs[k] = &streams[k].job;
    const lcs_kernel *kernel = kernel_in_use;
    lcs_status status;
    Py_BEGIN_ALLOW_THREADS
        status = lcs_decode_loose(kernel, jobs, count);
    Py_END_ALLOW_THREADS
    PyMem_Free(jobs);
    PyObject *peaks = status == LCS_OK ? PyList_New((Py_ssize_t)count) : PyErr_NoMemory();
    for (size_t k = 0; peaks && k < count; k++) {
        float peak = streams[k].peak;
        PyObject *item = peak == INVALID_STREAM_PEAK ? Py_NewRef(Py_None) : PyFloat_FromDouble(peak);
        if (!item || PyList_SetItem(peaks, (Py_ssize_t)k, item) != 0) Py_CLEAR(peaks);
    }
    return peaks;
}

/* Reads each item's stream, and writes its `out`, which must be exactly (stop - start) * cols aligned floats. */
PyObject *py_decode_streams(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *sequence;
    Py_ssize_t cols;
    int fused;
    if (!PyArg_ParseTuple(args, "Onp", &sequence, &cols, &fused)) return NULL;
    item_list list;
    bool parsed = open_list(sequence, sizeof(loose_stream), &list);
    loose_stream *streams = list.structs;
    for (size_t k = 0; parsed && k < list.count; k++) {
        parsed = parse_stream(PyTuple_GET_ITEM(list.items, k), cols, fused, &list.buffers[2 * k], &streams[k]);
    }
    PyObject *peaks = parsed ? decode_parsed(streams, list.count) : NULL;
    close_list(&list);
    return peaks;
}

/* Reads `values`, which must be aligned floats. */
PyObject *py_peak(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer values;
    if (!PyArg_ParseTuple(args, "y*", &values)) return NULL;
    PyObject *result = NULL;
    if (require_float_buffer(&values)) {
        const lcs_kernel *kernel = kernel_in_use;
        float peak;
        Py_BEGIN_ALLOW_THREADS
            peak = kernel->peak(values.buf, (size_t)values.len / sizeof(float));
        Py_END_ALLOW_THREADS
        result = PyFloat_FromDouble(peak);
    }
    PyBuffer_Release(&values);
    return result;
}

/* Reads and writes `values`, which must be aligned floats. */
PyObject *py_exponentiate(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer values;
    if (!PyArg_ParseTuple(args, "w*", &values)) return NULL;
    PyObject *result = NULL;
    if (require_float_buffer(&values)) {
        const lcs_kernel *kernel = kernel_in_use;
        double total;
        Py_BEGIN_ALLOW_THREADS
            total = kernel->exponentiate(values.buf, (size_t)values.len / sizeof(float));
        Py_END_ALLOW_THREADS
        result = PyFloat_FromDouble(total);
    }
    PyBuffer_Release(&values);
    return result;
}

/* Fills in *term from the tuple `item`, and takes its one buffer. Raises and returns false if it is wrong. */
static bool parse_term(PyObject *item, Py_buffer *powers, mix_term *term) {
    Py_ssize_t offset;
    if (!PyArg_ParseTuple(item, "y*nf", powers, &offset, &term->gain)) return false;
    term->powers = powers->buf;
    term->count = (size_t)powers->len / sizeof(float);
    term->offset = (size_t)offset;
    return require(offset >= 0, "the offset is negative") && require_float_buffer(powers);
}

/* Reads each term's powers, and writes `out`. All must be aligned floats. */
PyObject *py_log_of_sum(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *sequence;
    float least;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "Ofw*", &sequence, &least, &out)) return NULL;
    item_list list;
    bool parsed = open_list(sequence, sizeof(mix_term), &list) && require_float_buffer(&out);
    mix_term *terms = list.structs;
    for (size_t k = 0; parsed && k < list.count; k++) {
        parsed = parse_term(PyTuple_GET_ITEM(list.items, k), &list.buffers[2 * k], &terms[k]);
    }
    if (parsed) {
        const lcs_kernel *kernel = kernel_in_use;
        Py_BEGIN_ALLOW_THREADS
            kernel->log_of_sum(terms, list.count, least, out.buf, (size_t)out.len / sizeof(float));
        Py_END_ALLOW_THREADS
    }
    close_list(&list);
    PyBuffer_Release(&out);
    return parsed ? Py_NewRef(Py_None) : NULL;
}
