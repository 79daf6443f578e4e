/* TFRecords: finding them, checking them, and copying out the tensors that TensorFlow puts in them. */
#include "wire.h"

#define HEADER_BYTES 12
#define TRAILER_BYTES 4
#define MAX_RANK 30

/* Count the bounds of the whole records at the start of `data`, and store the first `room` of them. */
static npy_intp walk(const Py_buffer *data, int64_t overhead, int64_t *bounds, npy_intp room) {
    npy_intp count = 0;
    for (int64_t at = 0;;) {
        if (count < room) bounds[count] = at;
        count++;
        uint64_t length;
        if (data->len - at < overhead) return count;
        memcpy(&length, (const char *)data->buf + at, 8);
        if (length > (uint64_t)(data->len - at - overhead)) return count;
        at += (int64_t)length + overhead;
    }
}

static PyObject *find_records(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    int checksummed;
    if (!PyArg_ParseTuple(args, "y*p", &data, &checksummed)) return NULL;
    int64_t overhead = checksummed ? HEADER_BYTES + TRAILER_BYTES : 8;
    PyThreadState *thread = release_for(data.len); /* The first walk is slow: it waits for memory at each record. */
    npy_intp count = walk(&data, overhead, NULL, 0);
    regain(thread);
    PyObject *bounds = PyArray_ZEROS(1, &count, NPY_INT64, 0);
    if (bounds) walk(&data, overhead, PyArray_DATA((PyArrayObject *)bounds), count);
    PyBuffer_Release(&data);
    return bounds;
}

/* Record i lies between bounds i and i + 1. */
typedef struct {
    Py_buffer data;
    const int64_t *bounds;
    npy_intp count;
} Records;

static bool take_bounds(Records *records, PyArrayObject *array) {
    records->bounds = PyArray_DATA(array), records->count = PyArray_SIZE(array) - 1;
    return PyArray_TYPE(array) == NPY_INT64 && PyArray_ISCARRAY_RO(array) && records->count > 0;
}

/* False unless the record lies inside the data, with room for its header and its trailer. */
static inline bool find_payload(const Records *records, npy_intp number, Span *payload) {
    int64_t start = records->bounds[number], stop = records->bounds[number + 1];
    if (start < 0 || stop < start || stop > records->data.len || stop - start < HEADER_BYTES + TRAILER_BYTES)
        return false;
    const uint8_t *data = records->data.buf;
    *payload = (Span){data + start + HEADER_BYTES, data + stop - TRAILER_BYTES};
    return true;
}

static bool matches(uint32_t crc, const uint8_t *stored) {
    uint32_t masked = (crc >> 15 | crc << 17) + 0xA282EAD8;
    return !memcmp(&masked, stored, 4);
}

/* Records that are `step` apart are one component of three elements, and so tend to be equally long. */
static bool three_are_intact(const Records *records, npy_intp first, npy_intp step) {
    const uint8_t *payloads[3];
    size_t sizes[3];
    for (int k = 0; k < 3; k++) {
        Span span;
        if (!find_payload(records, first + k * step < records->count ? first + k * step : first, &span)) return false;
        payloads[k] = span.at, sizes[k] = span.end - span.at;
        const uint8_t *header = span.at - HEADER_BYTES;
        bool is_repeat = k && !memcmp(header, payloads[0] - HEADER_BYTES, HEADER_BYTES);
        if (!is_repeat && !matches(checksum(0, header, 8), header + 8)) return false;
    }
    uint32_t crcs[3] = {0};
    checksum_three(crcs, payloads, sizes);
    for (int k = 0; k < 3; k++)
        if (!matches(crcs[k], payloads[k] + sizes[k])) return false;
    return true;
}

/* Whether both CRCs of every record are right. */
static PyObject *records_are_intact(PyObject *Py_UNUSED(module), PyObject *args) {
    Records records;
    PyArrayObject *array;
    Py_ssize_t step;
    if (!PyArg_ParseTuple(args, "y*O!n", &records.data, &PyArray_Type, &array, &step)) return NULL;
    bool is_intact = take_bounds(&records, array) && step > 0 && step <= records.count;
    PyThreadState *thread = release_for(is_intact ? (uint64_t)records.bounds[records.count] - records.bounds[0] : 0);
    for (npy_intp group = 0; is_intact && group < records.count; group += 3 * step)
        for (npy_intp first = group; is_intact && first < MIN(group + step, records.count); first++)
            is_intact = three_are_intact(&records, first, step);
    regain(thread);
    PyBuffer_Release(&records.data);
    return PyBool_FromLong(is_intact);
}

/* Parse a record's TensorProto if it is laid out as TensorFlow does it, and give its rank, or else -1.
 * An `item_bytes` of 0 stands for one string. */
static int parse(const Records *records, npy_intp number, int code, int item_bytes, int64_t *shape, Span *content) {
    Span span;
    if (!find_payload(records, number, &span)) return -1;
    int64_t shape_bytes = take(&span, 0x08) == code ? take(&span, 0x12) : -1, bytes = item_bytes;
    if (shape_bytes < 0 || shape_bytes > span.end - span.at) return -1;
    int rank = 0;
    bool is_empty = false;
    for (Span axes = {span.at, span.at + shape_bytes}; axes.at < axes.end; rank++) {
        int64_t axis_bytes = take(&axes, 0x12);
        const uint8_t *start = axes.at;
        int64_t size = axis_bytes > 0 ? take(&axes, 0x08) : 0;
        if (axes.at - start != axis_bytes || size < 0 || size > INT32_MAX || rank == MAX_RANK) return -1;
        shape[rank] = size, bytes *= MAX(size, 1), is_empty |= !size;
        if (bytes > INT32_MAX || !item_bytes) return -1;
    }
    span.at += shape_bytes;
    int64_t stated = is_empty ? 0 : take(&span, 0x22);
    if (stated != span.end - span.at) return -1;
    if (!item_bytes) stated = take(&span, 0), bytes = span.end - span.at;
    *content = span;
    return is_empty || stated == bytes ? rank : -1;
}

/* The tensors in every `step`th record from `first` on: their shapes, and their bytes end to end or their strings.
 * The result is None unless all have the DataType `code` and one rank. */
static PyObject *tensors_in(const Records *records, npy_intp first, npy_intp step, int code, int item_bytes) {
    int64_t shape[MAX_RANK];
    Span content;
    int rank = parse(records, first, code, item_bytes, shape, &content);
    if (rank < 0) Py_RETURN_NONE;
    npy_intp count = (records->count - first - 1) / step + 1, dimensions[] = {count, rank}, total = 0, done = 0;
    Span *contents = PyMem_New(Span, count);
    PyObject *shapes = contents ? PyArray_SimpleNew(2, dimensions, NPY_INT64) : PyErr_NoMemory(), *values = NULL;
    for (; shapes && done < count; done++) {
        if (parse(records, first + done * step, code, item_bytes, shape, contents + done) != rank) break;
        int64_t *rows = PyArray_DATA((PyArrayObject *)shapes);
        for (int axis = 0; axis < rank; axis++) rows[done * rank + axis] = shape[axis];
        total += contents[done].end - contents[done].at;
    }
    if (done == count) values = PyArray_SimpleNew(1, item_bytes ? &total : &count, item_bytes ? NPY_UINT8 : NPY_OBJECT);
    char *place = values ? PyArray_DATA((PyArrayObject *)values) : NULL;
    PyObject **strings = item_bytes ? NULL : (PyObject **)place; /* Made with the GIL, and filled without it. */
    for (npy_intp i = 0; strings && values && i < count; i++)
        if (!(strings[i] = PyBytes_FromStringAndSize(NULL, contents[i].end - contents[i].at))) Py_CLEAR(values);
    PyThreadState *thread = release_for(values ? total : 0);
    for (npy_intp i = 0; values && i < count; i++) {
        Py_ssize_t size = contents[i].end - contents[i].at;
        place = (char *)memcpy(strings ? PyBytes_AS_STRING(strings[i]) : place, contents[i].at, size) + size;
    }
    regain(thread);
    PyMem_Free(contents);
    if (values) return Py_BuildValue("NN", shapes, values);
    Py_XDECREF(shapes);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *cut_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    Records records;
    PyArrayObject *array;
    Py_ssize_t first, step;
    unsigned char code, item_bytes;
    if (!PyArg_ParseTuple(args, "y*O!nnbb", &records.data, &PyArray_Type, &array, &first, &step, &code, &item_bytes))
        return NULL;
    bool is_sound = take_bounds(&records, array) && first >= 0 && first < records.count && step > 0;
    PyObject *result = is_sound ? tensors_in(&records, first, step, code, item_bytes) : Py_NewRef(Py_None);
    PyBuffer_Release(&records.data);
    return result;
}

static PyMethodDef methods[] = {
    {"find_records", find_records, METH_VARARGS, NULL},
    {"records_are_intact", records_are_intact, METH_VARARGS, NULL},
    {"cut_tensors", cut_tensors, METH_VARARGS, NULL},
    {0},
};

int add_records(PyObject *module) { return PyModule_AddFunctions(module, methods); }
