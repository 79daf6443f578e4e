/* The extension module, to which each of the other files adds its kernels. */
#define IMPORTS_NUMPY
#include "kernels.h"

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "snapshot_io._kernels._compiled",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__compiled(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && add_checksum(module) < 0) Py_CLEAR(module);
    if (module && add_collecting(module) < 0) Py_CLEAR(module);
    if (module && add_records(module) < 0) Py_CLEAR(module);
    if (module && add_examples(module) < 0) Py_CLEAR(module);
    if (module && add_permutation(module) < 0) Py_CLEAR(module);
    if (module && add_interleaving(module) < 0) Py_CLEAR(module);
    if (module && add_pages(module) < 0) Py_CLEAR(module);
    if (module && add_gather(module) < 0) Py_CLEAR(module);
    if (module && add_strings(module) < 0) Py_CLEAR(module);
    return module;
}
