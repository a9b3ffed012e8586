/* The Python binding; ../_native.pyi describes it. Arguments are checked here, so that no call
 * can reach outside its buffers. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "chunks.h"

static const lcs_kernel *kernel = &lcs_portable;

/* Taking the GIL back can cost more than this much checksum work. */
#define SMALL_BYTES (1 << 18)

static PyObject *raise_status(lcs_status status, const lcs_run *run, size_t bad) {
    if (status == LCS_NO_MEMORY) return PyErr_NoMemory();
    const char *reason = status == LCS_BAD_INDEX ? "index" : status == LCS_BAD_CHECKSUM ? "checksum" : "stream";
    PyObject *details = Py_BuildValue("Ks", (unsigned long long)(run->first + bad), reason);
    if (details) PyErr_SetObject(PyExc_ValueError, details);
    Py_XDECREF(details);
    return NULL;
}

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_TypeError, message);
    return condition;
}

static bool make_run(const Py_buffer *data, const Py_buffer *index, uint64_t tag, uint64_t first, lcs_run *run) {
    *run = (lcs_run){data->buf, (size_t)data->len, index->buf, (size_t)index->len / INDEX_ENTRY - 1, tag, first};
    return require(index->len > 0 && index->len % INDEX_ENTRY == 0, "the index is not whole entries");
}

static bool make_shape(Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t chunk_rows, lcs_shape *shape) {
    *shape = (lcs_shape){(size_t)rows, (size_t)cols, (size_t)MIN(chunk_rows, rows)};
    return require(rows > 0 && cols > 0 && chunk_rows > 0 && shape->chunk_rows <= MAX_CHUNK_VALUES / shape->cols,
                   "the shape is out of range");
}

static bool holds(const Py_buffer *buffer, size_t rows, size_t cols, size_t item) {
    size_t size;
    return require(!__builtin_mul_overflow(rows, cols * item, &size) && size == (size_t)buffer->len &&
                       (uintptr_t)buffer->buf % item == 0,
                   "the array is misaligned or does not match its shape");
}

static PyObject *list_other_chunks(const lcs_run *run) {
    PyObject *others = PyList_New(0);
    for (size_t chunk = 0; others && chunk < run->count; chunk++) {
        if (lcs_is_lilcom(lcs_method(run, chunk))) continue;
        PyObject *place = PyLong_FromSize_t(chunk);
        if (!place || PyList_Append(others, place)) Py_CLEAR(others);
        Py_XDECREF(place);
    }
    return others;
}

static PyObject *py_decode(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer data, index, out;
    unsigned long long tag, first;
    Py_ssize_t rows, cols, chunk_rows, start, stop;
    if (!PyArg_ParseTuple(args, "y*y*KKnnnnnw*", &data, &index, &tag, &first, &rows, &cols, &chunk_rows, &start, &stop, &out))
        return NULL;
    PyObject *result = NULL;
    lcs_run run;
    lcs_shape shape;
    if (make_run(&data, &index, tag, first, &run) && make_shape(rows, cols, chunk_rows, &shape) &&
        require(lcs_chunk_count(shape) == run.count && 0 <= start && start <= stop && stop <= rows, "the rows are out of range") &&
        holds(&out, (size_t)(stop - start), shape.cols, sizeof(float))) {
        lcs_status status;
        size_t bad = 0;
        Py_BEGIN_ALLOW_THREADS
        status = lcs_check(kernel, &run, &bad);
        if (status == LCS_OK) status = lcs_decode(kernel, &run, shape, (size_t)start, (size_t)stop, out.buf, &bad);
        Py_END_ALLOW_THREADS
        result = status == LCS_OK ? list_other_chunks(&run) : raise_status(status, &run, bad);
    }
    PyBuffer_Release(&data), PyBuffer_Release(&index), PyBuffer_Release(&out);
    return result;
}

static PyObject *checksums(PyObject *args, bool seal) {
    Py_buffer data, index;
    unsigned long long tag, first;
    if (!PyArg_ParseTuple(args, seal ? "w*y*KK" : "y*y*KK", &data, &index, &tag, &first)) return NULL;
    PyObject *result = NULL;
    lcs_run run;
    if (make_run(&data, &index, tag, first, &run)) {
        size_t bad = 0;
        PyThreadState *thread = data.len > SMALL_BYTES ? PyEval_SaveThread() : NULL;
        lcs_status status = seal ? lcs_seal(kernel, &run, data.buf, &bad) : lcs_check(kernel, &run, &bad);
        if (thread) PyEval_RestoreThread(thread);
        result = status == LCS_OK ? Py_NewRef(Py_None) : raise_status(status, &run, bad);
    }
    PyBuffer_Release(&data), PyBuffer_Release(&index);
    return result;
}

static PyObject *py_check(PyObject *Py_UNUSED(self), PyObject *args) { return checksums(args, false); }
static PyObject *py_seal(PyObject *Py_UNUSED(self), PyObject *args) { return checksums(args, true); }

static PyObject *encode_values(const void *values, bool is_double, lcs_shape shape, int tick_power) {
    size_t chunks = lcs_chunk_count(shape), total = 0;
    uint64_t *sizes = malloc(chunks * sizeof *sizes + lcs_encoded_bound(shape));
    if (!sizes) return PyErr_NoMemory();
    uint8_t *data = (uint8_t *)(sizes + chunks);
    lcs_status status;
    Py_BEGIN_ALLOW_THREADS
    status = lcs_encode(kernel, values, is_double, shape, tick_power, data, sizes);
    Py_END_ALLOW_THREADS
    PyObject *result = NULL, *list = status == LCS_OK ? PyList_New((Py_ssize_t)chunks) : PyErr_NoMemory();
    for (size_t chunk = 0; list && chunk < chunks; chunk++) {
        PyObject *size = PyLong_FromUnsignedLongLong(sizes[chunk]);
        total += sizes[chunk];
        if (!size || PyList_SetItem(list, (Py_ssize_t)chunk, size)) Py_CLEAR(list);
    }
    if (list) result = Py_BuildValue("NN", PyByteArray_FromStringAndSize((char *)data, (Py_ssize_t)total), list);
    free(sizes);
    return result;
}

static PyObject *py_encode(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer values;
    Py_ssize_t item, rows, cols, chunk_rows;
    int tick_power;
    if (!PyArg_ParseTuple(args, "y*nnnni", &values, &item, &rows, &cols, &chunk_rows, &tick_power)) return NULL;
    PyObject *result = NULL;
    lcs_shape shape;
    if (make_shape(rows, cols, chunk_rows, &shape) && require(item == 4 || item == 8, "the values are not floats") &&
        require(tick_power >= -20 && tick_power <= 20, "the tick is out of range") &&
        require(shape.chunk_rows < 1 << 28 && shape.cols < 1 << 28, "the chunks are too long") &&
        holds(&values, shape.rows, shape.cols, (size_t)item))
        result = encode_values(values.buf, item == 8, shape, tick_power);
    PyBuffer_Release(&values);
    return result;
}

static PyObject *py_restart_table(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer stream;
    Py_ssize_t rows, cols;
    if (!PyArg_ParseTuple(args, "y*nn", &stream, &rows, &cols)) return NULL;
    PyObject *table = NULL;
    lcs_shape shape;
    if (make_shape(rows, cols, rows, &shape))
        table = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(restart_entries(shape.rows * shape.cols) * RESTART_ENTRY));
    if (table) {
        decode_job job = {.bytes = stream.buf, .size = (size_t)stream.len, .rows = shape.rows, .cols = shape.cols};
        bool valid;
        Py_BEGIN_ALLOW_THREADS
        valid = kernel->find_restarts(&job, (uint8_t *)PyBytes_AS_STRING(table));
        Py_END_ALLOW_THREADS
        if (!valid) Py_SETREF(table, PyBytes_FromStringAndSize(NULL, 0));
    }
    PyBuffer_Release(&stream);
    return table;
}

static PyObject *py_crc32c(PyObject *Py_UNUSED(self), PyObject *bytes) {
    Py_buffer data;
    if (PyObject_GetBuffer(bytes, &data, PyBUF_SIMPLE)) return NULL;
    uint32_t checksum = lcs_crc32c(kernel, data.buf, (size_t)data.len);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(checksum);
}

static PyObject *py_kernels(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (const lcs_kernel *const *each = lcs_kernels; names && *each; each++) {
        if (!(*each)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*each)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *py_use_kernel(PyObject *Py_UNUSED(self), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (const lcs_kernel *const *each = lcs_kernels; *each; each++)
        if (!strcmp((*each)->name, name) && (*each)->supported()) {
            kernel = *each;
            Py_RETURN_NONE;
        }
    return PyErr_Format(PyExc_LookupError, "this processor cannot run a kernel named %s", name);
}

static PyMethodDef methods[] = {
    {"decode", py_decode, METH_VARARGS, NULL},
    {"check", py_check, METH_VARARGS, NULL},
    {"seal", py_seal, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"restart_table", py_restart_table, METH_VARARGS, NULL},
    {"crc32c", py_crc32c, METH_O, NULL},
    {"kernels", py_kernels, METH_NOARGS, NULL},
    {"use_kernel", py_use_kernel, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
