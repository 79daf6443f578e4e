/* Joining a column's strings, and cutting them apart again. */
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

PyObject *cut_strings(PyArrayObject *data, const int64_t *starts, PyArrayObject *lengths, bool is_text) {
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(lengths), PyArray_DIMS(lengths), NPY_OBJECT);
    const size_t *sizes = PyArray_DATA(lengths), size = PyArray_NBYTES(data), count = PyArray_SIZE(lengths);
    for (size_t k = 0, start = 0; result && k < count; start += sizes[k++]) {
        PyObject **place = (PyObject **)PyArray_DATA((PyArrayObject *)result) + k;
        if (starts) start = starts[k];
        if (start > size || sizes[k] > size - start) {
            PyErr_SetString(PyExc_IndexError, "a string lies outside its array");
        } else {
            const char *bytes = PyArray_BYTES(data) + start;
            Py_XSETREF(*place, is_text ? PyUnicode_DecodeUTF8(bytes, sizes[k], "surrogatepass")
                                       : PyBytes_FromStringAndSize(bytes, sizes[k]));
        }
        if (PyErr_Occurred()) Py_CLEAR(result);
    }
    return result;
}

/* (data, starts, lengths, is_text) */
static PyObject *cut_at(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *data, *starts, *lengths;
    int is_text;
    PyTypeObject *array = &PyArray_Type;
    if (!PyArg_ParseTuple(args, "O!O!O!p", array, &data, array, &starts, array, &lengths, &is_text)) return NULL;
    if (!PyArray_ISCARRAY_RO(data) || !is_int64_vector(starts) || !is_int64_vector(lengths) ||
        PyArray_SIZE(starts) != PyArray_SIZE(lengths))
        return PyErr_Format(PyExc_TypeError, "expected contiguous bytes, and two equally long vectors of int64");
    return cut_strings(data, PyArray_DATA(starts), lengths, is_text);
}

static PyMethodDef methods[] = {
    {"join_strings", join_strings, METH_O, NULL}, {"cut_strings", cut_at, METH_VARARGS, NULL}, {0}};

int add_strings(PyObject *module) { return PyModule_AddFunctions(module, methods); }
