/* Joining a column's strings. gather.c cuts them apart again. */
#include "kernels.h"

/* (a list of bytes or of str): their lengths in bytes and their bytes end to end, or None for anything unusual. */
static PyObject *join_strings(PyObject *Py_UNUSED(module), PyObject *list) {
    PyObject *items = PySequence_List(list), *lengths = NULL, *joined = NULL, *result = NULL;
    npy_intp count = items ? PyList_GET_SIZE(items) : 0, total = 0;
    const char **starts = items ? PyMem_Malloc((count + 1) * sizeof(char *)) : NULL;
    if (!starts || !(lengths = PyArray_SimpleNew(1, &count, NPY_INT64))) goto done;
    int64_t *sizes = PyArray_DATA((PyArrayObject *)lengths);
    for (npy_intp k = 0; k < count; total += sizes[k++]) {
        PyObject *item = PyList_GET_ITEM(items, k);
        if (PyUnicode_Check(item) && PyUnicode_IS_COMPACT_ASCII(item)) {
            starts[k] = PyUnicode_DATA(item), sizes[k] = PyUnicode_GET_LENGTH(item);
            continue;
        }
        /* PyUnicode_AsUTF8 would leave a copy inside the user's string. */
        if (PyUnicode_Check(item)) {
            if (!(item = PyUnicode_AsEncodedString(item, "utf-8", "surrogatepass"))) goto done;
            PyList_SetItem(items, k, item);
        }
        if (!PyBytes_Check(item)) goto done;
        starts[k] = PyBytes_AS_STRING(item), sizes[k] = PyBytes_GET_SIZE(item);
    }
    if (!(joined = PyArray_SimpleNew(1, &total, NPY_UINT8))) goto done;
    char *to = PyArray_DATA((PyArrayObject *)joined);
    PyThreadState *thread = release_for(total);
    for (npy_intp k = 0; k < count; to += sizes[k++]) memcpy(to, starts[k], sizes[k]);
    regain(thread);
    result = PyTuple_Pack(2, lengths, joined);
done:
    PyMem_Free(starts);
    Py_XDECREF(items);
    Py_XDECREF(lengths);
    Py_XDECREF(joined);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"join_strings", join_strings, METH_O, NULL}, {0}};

int add_strings(PyObject *module) { return PyModule_AddFunctions(module, methods); }
