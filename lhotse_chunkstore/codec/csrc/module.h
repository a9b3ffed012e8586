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

/* Call once, before py_read_step. Returns false with an exception set if NumPy cannot be imported. */
bool prepare_reading(void);

PyObject *py_read_step(PyObject *self, PyObject *const *args, Py_ssize_t count);
