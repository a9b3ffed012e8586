/* What the files of the Python binding share; ../_native.pyi describes the binding. Arguments are checked there, so
 * that no call can reach outside its buffers, and no buffer from Python needs slack.
 *
 * Every function is called with the GIL held. One that returns an object returns a new reference, or NULL with an
 * exception set. The py_ functions release the buffers that they take, also when they fail. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "chunks.h"

/* The one in use, which py_use_kernel sets. */
extern const lcs_kernel *kernel_in_use;

/* Returns the condition, and raises TypeError if it is false. */
bool require(bool condition, const char *message);

/* Raises and returns false unless the buffer, which it does not read, is exactly rows * cols aligned items. A row's
 * size must not overflow. */
bool require_array(const Py_buffer *buffer, size_t rows, size_t cols, size_t item_size);

/* Call once, before py_read_step. Returns false with an exception set if NumPy cannot be imported. */
bool prepare_reading(void);

PyObject *py_read_step(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *py_stream_header(PyObject *self, PyObject *stream);
PyObject *py_decode_streams(PyObject *self, PyObject *args);
PyObject *py_peak(PyObject *self, PyObject *args);
PyObject *py_exponentiate(PyObject *self, PyObject *args);
PyObject *py_log_of_sum(PyObject *self, PyObject *args);
