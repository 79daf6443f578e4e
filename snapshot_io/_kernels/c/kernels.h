/* What the files of the extension share. */
#ifndef SNAPSHOT_IO_KERNELS_H
#define SNAPSHOT_IO_KERNELS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL snapshot_io_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if PY_BIG_ENDIAN || SIZEOF_SIZE_T < 8
#error "The kernels need a 64-bit, little-endian machine."
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Getting the GIL back from a busy thread takes longer than the work on fewer bytes does. */
static inline PyThreadState *release_for(uint64_t bytes) { return bytes >= (64 << 10) ? PyEval_SaveThread() : NULL; }
static inline void regain(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

static inline bool is_int64_vector(PyArrayObject *array) {
    return PyArray_ISCARRAY_RO(array) && PyArray_NDIM(array) == 1 &&
           PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64);
}

/* Each file adds its own functions and types to the module, and returns -1 on failure. */
int add_pages(PyObject *module);
int add_gather(PyObject *module);
int add_strings(PyObject *module);
int add_checksum(PyObject *module);
int add_collecting(PyObject *module);
int add_records(PyObject *module);
int add_examples(PyObject *module);
int add_permutation(PyObject *module);
int add_interleaving(PyObject *module);

/* An object array of bytes or str in the shape of `lengths`, from `starts` in `data`, or without those end to end. */
PyObject *cut_strings(PyArrayObject *data, const int64_t *starts, PyArrayObject *lengths, bool is_text);

/* The CRC32C of `data`, where `crc` is that of the bytes before it. */
uint32_t checksum(uint32_t crc, const uint8_t *data, size_t size);
/* The same for three runs of bytes at once, which a processor does nearly as quickly as one. */
void checksum_three(uint32_t crcs[3], const uint8_t *const data[3], const size_t sizes[3]);

#endif
