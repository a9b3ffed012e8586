/* What the files of the Python binding share; ../_native.pyi describes the binding. Arguments are checked there, so
 * that no call can reach outside its buffers, and no buffer from Python needs slack.
 *
 * Every function is called with the GIL held. One that returns an object returns a new reference, or NULL with an
 * exception set. The py_ functions release the buffers that they take, also when they fail. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "chunks.h"

/* The kernel that does the work, which py_use_kernel sets. */
extern const lcs_kernel *kernel_in_use;

/* Looks up what py_read_step needs of NumPy, once, before its first call. Returns false with an exception set if
 * NumPy cannot be imported. */
bool prepare_reading(void);

/* Is Kernel.next_range. Reads the bytes in `fetched`, and writes nothing. */
PyObject *py_next_range(PyObject *self, PyObject *const *args, Py_ssize_t count);

/* Is Kernel.read_step. Reads the bytes in `fetched`, and writes only the arrays that it has allocated. */
PyObject *py_read_step(PyObject *self, PyObject *const *args, Py_ssize_t count);
