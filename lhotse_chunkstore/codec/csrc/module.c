/* The Python module, and its binding for all but whole records. module.h has the rules. */
#include "module.h"

#include <math.h>

/* ---- Runs of chunks ---- */

const lcs_kernel *kernel_in_use = &lcs_portable;

/* Checking or sealing up to 256 KiB keeps the GIL, because taking it back can cost more than that much work. */
#define MAX_SIZE_WITH_GIL (1 << 18)

/* The word that Python gets for one of the three LCS_BAD_ statuses. */
static const char *reason_for(lcs_status status) {
    if (status == LCS_BAD_INDEX) return "index";
    if (status == LCS_BAD_CHECKSUM) return "checksum";
    return "stream";
}

/* Raises MemoryError, or ValueError(the chunk's number, reason). Reads none of the run's buffers. Returns NULL. */
static PyObject *raise_status(lcs_status status, const lcs_run *run, size_t bad_position) {
    if (status == LCS_NO_MEMORY) return PyErr_NoMemory();
    unsigned long long number = run->first + bad_position;
    PyObject *details = Py_BuildValue("Ks", number, reason_for(status));
    if (details) PyErr_SetObject(PyExc_ValueError, details);
    Py_XDECREF(details);
    return NULL;
}

/* Returns the condition, and raises TypeError if it is false. */
static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_TypeError, message);
    return condition;
}

/* Points *run at the two buffers, which it does not read. Raises and returns false unless the index is one or more
 * whole entries, and *run must then not be used. */
static bool make_run(const Py_buffer *data, const Py_buffer *index, uint64_t tag, uint64_t first, lcs_run *run) {
    *run = (lcs_run){
        .data = data->buf,
        .size = (size_t)data->len,
        .index = index->buf,
        .count = (size_t)index->len / INDEX_ENTRY_SIZE - 1,
        .tag = tag,
        .first = first,
    };
    return require(index->len > 0 && index->len % INDEX_ENTRY_SIZE == 0, "the index is not whole entries");
}

/* Sets *shape. Raises and returns false unless it is as lcs_shape requires, and it must then not be used. */
static bool make_shape(Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t chunk_rows, lcs_shape *shape) {
    *shape = (lcs_shape){.rows = (size_t)rows, .cols = (size_t)cols, .chunk_rows = (size_t)MIN(chunk_rows, rows)};
    bool positive = rows > 0 && cols > 0 && chunk_rows > 0;
    return require(positive && shape->chunk_rows <= MAX_CHUNK_VALUES / shape->cols, "the shape is out of range");
}

/* Raises and returns false unless the buffer, which it does not read, is exactly rows * cols aligned items. A row's
 * size must not overflow. */
static bool require_array(const Py_buffer *buffer, size_t rows, size_t cols, size_t item_size) {
    size_t size;
    bool overflows = __builtin_mul_overflow(rows, cols * item_size, &size);
    bool matches = !overflows && size == (size_t)buffer->len;
    return require(matches && (uintptr_t)buffer->buf % item_size == 0,
                   "the array is misaligned or does not match its shape");
}

/* Raises and returns false unless the two are the size of a float or a double, and the power of a tick. */
static bool require_floats(Py_ssize_t item_size, int tick_power) {
    return require(item_size == sizeof(float) || item_size == sizeof(double), "the values are not floats") &&
           require(tick_power >= -MAX_TICK_POWER && tick_power <= MAX_TICK_POWER, "the tick is out of range");
}

/* Lists the positions of the chunks that lcs_decode_as leaves alone. Reads the index and the method bytes of a run that
 * passed lcs_check. */
static PyObject *list_other_chunks(const lcs_run *run, lcs_format format) {
    PyObject *others = PyList_New(0);
    for (size_t position = 0; others && position < run->count; position++) {
        if (lcs_decodes(format, lcs_method(run, position))) continue;
        PyObject *item = PyLong_FromSize_t(position);
        if (!item || PyList_Append(others, item) != 0) Py_CLEAR(others);
        Py_XDECREF(item);
    }
    return others;
}

/* Is py_rice_decode if `rice`, and otherwise py_decode.
 *
 * Reads `data` and `index`, and writes `out`, which must be exactly (stop - start) * cols aligned items. After an
 * error in the arguments, the index or a checksum, `out` is untouched. After any other it may be partly written. */
static PyObject *decode_run(PyObject *args, bool rice) {
    Py_buffer data, index, out;
    unsigned long long tag, first;
    Py_ssize_t rows, cols, chunk_rows, start, stop, item_size = sizeof(float);
    int tick_power = 0;
    if (!PyArg_ParseTuple(args, rice ? "y*y*KKnnnnnw*ni" : "y*y*KKnnnnnw*", &data, &index, &tag, &first, &rows, &cols,
                          &chunk_rows, &start, &stop, &out, &item_size, &tick_power)) {
        return NULL;
    }
    PyObject *result = NULL;
    lcs_run run;
    lcs_shape shape;
    bool window_fits = 0 <= start && start <= stop && stop <= rows;
    if (make_run(&data, &index, tag, first, &run) && make_shape(rows, cols, chunk_rows, &shape) &&
        require(lcs_chunk_count(shape) == run.count && window_fits, "the rows are out of range") &&
        require_floats(item_size, tick_power) &&
        require_array(&out, (size_t)(stop - start), shape.cols, (size_t)item_size)) {
        lcs_format format = {.is_rice = rice, .is_double = item_size == sizeof(double), .tick_power = tick_power};
        lcs_status status;
        size_t bad_position = 0;
        Py_BEGIN_ALLOW_THREADS
            status = lcs_check(kernel_in_use, &run, &bad_position);
            if (status == LCS_OK) {
                status = lcs_decode_as(format, kernel_in_use, &run, shape, (size_t)start, (size_t)stop, out.buf,
                                       &bad_position);
            }
        Py_END_ALLOW_THREADS
        result = status == LCS_OK ? list_other_chunks(&run, format) : raise_status(status, &run, bad_position);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&index);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *py_decode(PyObject *Py_UNUSED(self), PyObject *args) { return decode_run(args, false); }
static PyObject *py_rice_decode(PyObject *Py_UNUSED(self), PyObject *args) { return decode_run(args, true); }

/* Is py_seal if `seal`, and otherwise py_check. */
static PyObject *check_or_seal(PyObject *args, bool seal) {
    Py_buffer data, index;
    unsigned long long tag, first;
    if (!PyArg_ParseTuple(args, seal ? "w*y*KK" : "y*y*KK", &data, &index, &tag, &first)) return NULL;
    PyObject *result = NULL;
    lcs_run run;
    if (make_run(&data, &index, tag, first, &run)) {
        size_t bad_position = 0;
        PyThreadState *thread = data.len > MAX_SIZE_WITH_GIL ? PyEval_SaveThread() : NULL;
        lcs_status status = seal ? lcs_seal(kernel_in_use, &run, data.buf, &bad_position)
                                 : lcs_check(kernel_in_use, &run, &bad_position);
        if (thread) PyEval_RestoreThread(thread);
        result = status == LCS_OK ? Py_NewRef(Py_None) : raise_status(status, &run, bad_position);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&index);
    return result;
}

/* Reads `data` and `index`, and writes neither. */
static PyObject *py_check(PyObject *Py_UNUSED(self), PyObject *args) { return check_or_seal(args, false); }

/* Reads `data` and `index`, and writes the checksums in `data`. After an error it is unchanged. */
static PyObject *py_seal(PyObject *Py_UNUSED(self), PyObject *args) { return check_or_seal(args, true); }

/* lcs_encode or lcs_rice_encode. */
typedef __typeof__(lcs_encode) encoder;

/* Returns (chunks, sizes) for arguments that are as `encode` requires. Allocates and frees that function's output. */
static PyObject *encode_values(encoder *encode, const void *values, bool is_double, lcs_shape shape, int tick_power) {
    size_t chunks = lcs_chunk_count(shape);
    /* One allocation: the sizes, then the chunks. */
    uint64_t *sizes = malloc(chunks * sizeof *sizes + lcs_encoded_bound(shape));
    if (!sizes) return PyErr_NoMemory();
    uint8_t *data = (uint8_t *)(sizes + chunks);
    lcs_status status;
    Py_BEGIN_ALLOW_THREADS
        status = encode(kernel_in_use, values, is_double, shape, tick_power, data, sizes);
    Py_END_ALLOW_THREADS

    PyObject *size_list = status == LCS_OK ? PyList_New((Py_ssize_t)chunks) : PyErr_NoMemory();
    size_t total = 0;
    for (size_t position = 0; size_list && position < chunks; position++) {
        PyObject *size = PyLong_FromUnsignedLongLong(sizes[position]);
        total += sizes[position];
        if (!size || PyList_SetItem(size_list, (Py_ssize_t)position, size) != 0) Py_CLEAR(size_list);
    }
    PyObject *result = NULL;
    if (size_list) {
        PyObject *encoded = PyByteArray_FromStringAndSize((char *)data, (Py_ssize_t)total);
        result = Py_BuildValue("NN", encoded, size_list); /* takes over both references, and fails on a NULL */
    }
    free(sizes);
    return result;
}

/* Is py_encode or py_rice_encode. Reads `values`, which must be exactly rows * cols aligned floats or doubles. */
static PyObject *encode_run(PyObject *args, encoder *encode) {
    Py_buffer values;
    Py_ssize_t item_size, rows, cols, chunk_rows;
    int tick_power;
    if (!PyArg_ParseTuple(args, "y*nnnni", &values, &item_size, &rows, &cols, &chunk_rows, &tick_power)) return NULL;
    PyObject *result = NULL;
    lcs_shape shape;
    if (make_shape(rows, cols, chunk_rows, &shape) && require_floats(item_size, tick_power) &&
        require(shape.chunk_rows < CODE_LIMIT && shape.cols < CODE_LIMIT, "the chunks are too long") &&
        require_array(&values, shape.rows, shape.cols, (size_t)item_size)) {
        result = encode_values(encode, values.buf, item_size == sizeof(double), shape, tick_power);
    }
    PyBuffer_Release(&values);
    return result;
}

static PyObject *py_encode(PyObject *Py_UNUSED(self), PyObject *args) { return encode_run(args, lcs_encode); }
static PyObject *py_rice_encode(PyObject *Py_UNUSED(self), PyObject *args) { return encode_run(args, lcs_rice_encode); }

/* Reads `stream`, and returns its table as new bytes. They are empty if find_restarts finds the stream invalid. */
static PyObject *py_restart_table(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer stream;
    Py_ssize_t rows, cols;
    if (!PyArg_ParseTuple(args, "y*nn", &stream, &rows, &cols)) return NULL;
    PyObject *table = NULL;
    lcs_shape shape;
    if (make_shape(rows, cols, rows, &shape)) {
        size_t table_size = restart_entries(shape.rows * shape.cols) * RESTART_ENTRY_SIZE;
        table = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)table_size);
    }
    if (table) {
        decode_job job = {.bytes = stream.buf, .size = (size_t)stream.len, .rows = shape.rows, .cols = shape.cols};
        bool valid;
        Py_BEGIN_ALLOW_THREADS
            valid = kernel_in_use->find_restarts(&job, (uint8_t *)PyBytes_AS_STRING(table));
        Py_END_ALLOW_THREADS
        if (!valid) Py_SETREF(table, PyBytes_FromStringAndSize(NULL, 0));
    }
    PyBuffer_Release(&stream);
    return table;
}

/* Reads all of `bytes`, any contiguous buffer. Keeps the GIL. */
static PyObject *py_crc32c(PyObject *Py_UNUSED(self), PyObject *bytes) {
    Py_buffer data;
    if (PyObject_GetBuffer(bytes, &data, PyBUF_SIMPLE) != 0) return NULL;
    uint32_t checksum = lcs_crc32c(kernel_in_use, data.buf, (size_t)data.len);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(checksum);
}

/* ---- Loose streams, peaks and mixing ---- */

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
static PyObject *py_stream_header(PyObject *Py_UNUSED(self), PyObject *stream) {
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
static PyObject *py_decode_streams(PyObject *Py_UNUSED(self), PyObject *args) {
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
static PyObject *py_peak(PyObject *Py_UNUSED(self), PyObject *args) {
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
static PyObject *py_exponentiate(PyObject *Py_UNUSED(self), PyObject *args) {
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
static PyObject *py_log_of_sum(PyObject *Py_UNUSED(self), PyObject *args) {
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

/* ---- SpecAugment ---- */

/* Sets *rows. Raises and returns false unless the buffer, which it does not read, is one or more rows of floats. */
static bool count_rows(const Py_buffer *buffer, Py_ssize_t cols, size_t *rows) {
    *rows = cols > 0 ? (size_t)buffer->len / sizeof(float) / (size_t)cols : 0;
    return require(*rows > 0, "there are no rows") && require_array(buffer, *rows, (size_t)cols, sizeof(float));
}

/* Reads `values`, and writes `out`. Both must be whole rows of aligned floats, and must not overlap. */
static PyObject *py_stretch(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer values, out;
    Py_ssize_t cols;
    if (!PyArg_ParseTuple(args, "y*nw*", &values, &cols, &out)) return NULL;
    size_t rows, out_rows;
    bool parsed = count_rows(&values, cols, &rows) && count_rows(&out, cols, &out_rows);
    if (parsed) {
        const lcs_kernel *kernel = kernel_in_use;
        Py_BEGIN_ALLOW_THREADS
            kernel->stretch(values.buf, rows, (size_t)cols, out.buf, out_rows);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&out);
    return parsed ? Py_NewRef(Py_None) : NULL;
}

/* ---- Fbank ---- */

/* Raises and returns false unless the job's numbers are as fbank_job requires. A negative one has become huge. */
static bool require_fbank_settings(const fbank_job *job) {
    size_t size = job->fft_size, last_start;
    bool is_power_of_two = size >= MIN_FFT_SIZE && size <= INT32_MAX && (size & (size - 1)) == 0;
    bool overflows = __builtin_mul_overflow(MAX(job->frames, 1) - 1, job->shift, &last_start);
    return require(is_power_of_two && 0 < job->length && job->length <= size, "the FFT does not suit the window") &&
           require(job->count > 0 && job->lead <= job->length && !overflows && last_start < job->count + job->lead,
                   "the frames are out of range") &&
           require(job->bins > 0, "there are no filters") &&
           require(isnormal(job->least) && job->least > 0, "the floor is out of range");
}

/* Reads `samples`, and the bank's window and filters. Writes `out`, which must be exactly frames * bins floats. All
 * must be aligned floats. */
static PyObject *py_fbank(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer samples, window, filters, out;
    Py_ssize_t bins, fft_size, shift, lead, frames;
    int removes_mean;
    float preemphasis, least;
    if (!PyArg_ParseTuple(args, "y*(y*y*nnnnpff)nw*", &samples, &window, &filters, &bins, &fft_size, &shift, &lead,
                          &removes_mean, &preemphasis, &least, &frames, &out)) {
        return NULL;
    }
    fbank_job job = {
        .samples = samples.buf,
        .count = (size_t)samples.len / sizeof(float),
        .window = window.buf,
        .length = (size_t)window.len / sizeof(float),
        .shift = (size_t)shift,
        .lead = (size_t)lead,
        .removes_mean = removes_mean,
        .preemphasis = preemphasis,
        .fft_size = (size_t)fft_size,
        .filters = filters.buf,
        .bins = (size_t)bins,
        .least = least,
        .out = out.buf,
        .frames = (size_t)frames,
    };
    PyObject *result = NULL;
    if (require_float_buffer(&samples) && require_float_buffer(&window) && require_fbank_settings(&job) &&
        require_array(&filters, job.bins, job.fft_size / 2 + 1, sizeof(float)) &&
        require_array(&out, job.frames, job.bins, sizeof(float))) {
        const lcs_kernel *kernel = kernel_in_use;
        lcs_status status;
        Py_BEGIN_ALLOW_THREADS
            status = kernel->fbank(&job);
        Py_END_ALLOW_THREADS
        result = status == LCS_OK ? Py_NewRef(Py_True) : PyErr_NoMemory();
    }
    PyBuffer_Release(&samples);
    PyBuffer_Release(&window);
    PyBuffer_Release(&filters);
    PyBuffer_Release(&out);
    return result;
}

/* ---- The module ---- */

/* Lists the names of the kernels that this processor supports, fastest first. */
static PyObject *py_kernels(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (const lcs_kernel *const *each = lcs_kernels; names && *each; each++) {
        if (!(*each)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*each)->name);
        if (!name || PyList_Append(names, name) != 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

/* Sets the kernel for the whole process. If no supported one has the name, raises LookupError and changes nothing. */
static PyObject *py_use_kernel(PyObject *Py_UNUSED(self), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (const lcs_kernel *const *each = lcs_kernels; *each; each++) {
        if (strcmp((*each)->name, name) == 0 && (*each)->supported()) {
            kernel_in_use = *each;
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_LookupError, "this processor cannot run a kernel named %s", name);
}

static PyMethodDef methods[] = {
    {"decode", py_decode, METH_VARARGS, NULL},
    {"check", py_check, METH_VARARGS, NULL},
    {"seal", py_seal, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"restart_table", py_restart_table, METH_VARARGS, NULL},
    {"rice_decode", py_rice_decode, METH_VARARGS, NULL},
    {"rice_encode", py_rice_encode, METH_VARARGS, NULL},
    {"next_range", (PyCFunction)(void (*)(void))py_next_range, METH_FASTCALL, NULL},
    {"read_step", (PyCFunction)(void (*)(void))py_read_step, METH_FASTCALL, NULL},
    {"stream_header", py_stream_header, METH_O, NULL},
    {"decode_streams", py_decode_streams, METH_VARARGS, NULL},
    {"peak", py_peak, METH_VARARGS, NULL},
    {"exponentiate", py_exponentiate, METH_VARARGS, NULL},
    {"log_of_sum", py_log_of_sum, METH_VARARGS, NULL},
    {"stretch", py_stretch, METH_VARARGS, NULL},
    {"fbank", py_fbank, METH_VARARGS, NULL},
    {"crc32c", py_crc32c, METH_O, NULL},
    {"kernels", py_kernels, METH_NOARGS, NULL},
    {"use_kernel", py_use_kernel, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_native",
    .m_size = -1, /* the module's state is in globals */
    .m_methods = methods,
};

/* Python calls this on import. */
PyMODINIT_FUNC PyInit__native(void) { return prepare_reading() ? PyModule_Create(&definition) : NULL; }
