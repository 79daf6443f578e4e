/* Parsing Examples into a column for each feature. One walk measures the columns, and a second one fills them. */
#include "wire.h"

enum { NO_KIND = 0, FIELD_1 = 0x0A, FIELD_2 = 0x12, BYTES_LIST = 0x0A, FLOAT_LIST = 0x12, INT64_LIST = 0x1A };
#define MOST_NAMES 1024
#define SLOTS (2 * MOST_NAMES)

typedef struct {
    Span name;
    uint8_t kind; /* Of its values. */
    npy_intp last_row, num_entries, num_values, num_bytes;
    int64_t *rows, *counts, *bounds; /* The arrays are NULL during the first walk. */
    uint8_t *kinds, *values;
} Column;

typedef struct {
    Column *slots[SLOTS], all[MOST_NAMES];
    int count;
} Columns;

static inline size_t size_of(Span span) { return span.end - span.at; }

static inline bool take_field(Span *message, uint8_t tag, Span *content) {
    int64_t size = take(message, tag);
    if (size < 0 || (size_t)size > size_of(*message)) return false;
    *content = (Span){message->at, message->at + size};
    message->at += size;
    return true;
}

/* Narrow a message to the content of its only field. An empty message stays empty. */
static inline bool enter(Span *message, uint8_t tag) {
    Span rest = *message;
    return !size_of(rest) || (take_field(&rest, tag, message) && !size_of(rest));
}

static Column *column_named(Columns *columns, Span name) {
    for (uint32_t probe = checksum(0, name.at, size_of(name));; probe++) {
        Column **slot = columns->slots + probe % SLOTS;
        if (!*slot) {
            if (columns->count == MOST_NAMES) return NULL;
            columns->all[columns->count] = (Column){.name = name, .last_row = -1};
            return *slot = columns->all + columns->count++;
        }
        if (size_of((*slot)->name) == size_of(name) && !memcmp((*slot)->name.at, name.at, size_of(name))) return *slot;
    }
}

/* It has no branches, since the lengths of varints can't be foreseen. The last byte must end one. */
static bool read_varints(Span packed, uint64_t *values) {
    uint64_t value = 0, shift = 0, all_shifts = 0;
    for (const uint8_t *at = packed.at; at < packed.end; at++) {
        uint64_t goes_on = -(uint64_t)(*at >> 7);
        *values = value |= (uint64_t)(*at & 127) << shift % 64;
        all_shifts |= shift;
        values += 1 + (int64_t)goes_on, value &= goes_on, shift = (shift + 7) & goes_on;
    }
    return all_shifts < 64;
}

static bool add_values(Column *column, uint8_t kind, Span list) {
    if (kind == BYTES_LIST) {
        for (Span string; size_of(list); column->num_bytes += size_of(string), column->num_values++) {
            if (!take_field(&list, FIELD_1, &string)) return false;
            if (!column->values) continue;
            memcpy(column->values + column->num_bytes, string.at, size_of(string));
            column->bounds[column->num_values + 1] = column->num_bytes + size_of(string);
        }
        return true;
    }
    if (!enter(&list, FIELD_1)) return false;
    if (!size_of(list)) return true;
    if (kind == FLOAT_LIST) {
        if (size_of(list) % 4) return false;
        if (column->values) memcpy(column->values + 4 * column->num_values, list.at, size_of(list));
        column->num_values += size_of(list) / 4;
        return true;
    }
    if (list.end[-1] > 127) return false;
    if (column->values && !read_varints(list, (uint64_t *)column->values + column->num_values)) return false;
    uint32_t count = 0;
    for (size_t k = 0; k < size_of(list); k++) count += list.at[k] < 128;
    column->num_values += count;
    return true;
}

static bool add_example(Columns *columns, Span example, npy_intp row) {
    if (size_of(example) > INT32_MAX || !enter(&example, FIELD_1)) return false;
    for (Span entry, name, feature; size_of(example);) {
        if (!take_field(&example, FIELD_1, &entry) || !take_field(&entry, FIELD_1, &name)) return false;
        if (!take_field(&entry, FIELD_2, &feature) || size_of(entry)) return false;
        Column *column = column_named(columns, name);
        if (!column || column->last_row == row) return false;
        uint8_t kind = size_of(feature) ? *feature.at : NO_KIND;
        if (size_of(feature) && kind != BYTES_LIST && kind != FLOAT_LIST && kind != INT64_LIST) return false;
        npy_intp before = column->num_values, at = column->num_entries++;
        if (!enter(&feature, kind) || !add_values(column, kind, feature)) return false;
        if (column->num_values > before) {
            if (before && kind != column->kind) return false;
            column->kind = kind;
        }
        column->last_row = row;
        if (!column->rows) continue;
        column->rows[at] = row, column->kinds[at] = kind, column->counts[at] = column->num_values - before;
    }
    return true;
}

static bool walk(Columns *columns, PyObject *data, PyArrayObject *starts, PyArrayObject *stops) {
    const uint8_t *bytes = (const uint8_t *)PyBytes_AS_STRING(data);
    const int64_t *from = PyArray_DATA(starts), *to = PyArray_DATA(stops), size = PyBytes_GET_SIZE(data);
    npy_intp count = PyArray_SIZE(starts), row = 0;
    PyThreadState *thread = release_for(size);
    for (; row < count; row++) {
        if (from[row] < 0 || to[row] < from[row] || to[row] > size) break;
        if (!add_example(columns, (Span){bytes + from[row], bytes + to[row]}, row)) break;
    }
    regain(thread);
    return row == count;
}

/* Make a column's arrays in the sizes that it was measured at, and start its counts again. */
static PyObject *with_arrays(Column *column) {
    bool has_strings = column->kind == BYTES_LIST;
    npy_intp entries = column->num_entries, values = column->num_values;
    npy_intp sizes[] = {entries, entries, entries, has_strings ? column->num_bytes : values, has_strings * values + 1};
    int type = has_strings ? NPY_UINT8 : column->kind == FLOAT_LIST ? NPY_FLOAT32 : NPY_INT64;
    int types[] = {NPY_INT64, NPY_UINT8, NPY_INT64, type, NPY_INT64};
    PyObject *name = PyBytes_FromStringAndSize((const char *)column->name.at, size_of(column->name));
    PyObject *result = name ? Py_BuildValue("[Ni]", name, column->kind) : NULL;
    void *data[5];
    for (int k = 0; result && k < 5; k++) {
        PyObject *array = PyArray_SimpleNew(1, sizes + k, types[k]);
        if (array && !PyList_Append(result, array)) data[k] = PyArray_DATA((PyArrayObject *)array);
        else Py_CLEAR(result);
        Py_XDECREF(array);
    }
    if (!result) return NULL;
    *column = (Column){column->name, column->kind, -1, 0, 0, 0, data[0], data[2], data[4], data[1], data[3]};
    column->bounds[0] = 0;
    return result;
}

/* (data, starts, stops): for each name [name, kind, rows, kinds, counts, values, the bounds of strings], or None.
   Both walks must see the same, so `data` is bytes, and nobody else may hold the two arrays. */
static PyObject *parse_examples(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *data;
    PyArrayObject *starts, *stops;
    if (!PyArg_ParseTuple(args, "SO!O!", &data, &PyArray_Type, &starts, &PyArray_Type, &stops)) return NULL;
    if (!is_int64_vector(starts) || !is_int64_vector(stops) || PyArray_SIZE(starts) != PyArray_SIZE(stops))
        Py_RETURN_NONE;
    Columns *columns = PyMem_Calloc(1, sizeof(Columns));
    if (!columns) return PyErr_NoMemory();
    PyObject *result = walk(columns, data, starts, stops) ? PyList_New(columns->count) : NULL;
    for (int k = 0; result && k < columns->count; k++) {
        PyObject *own = with_arrays(columns->all + k);
        if (!own || PyList_SetItem(result, k, own)) Py_CLEAR(result);
    }
    if (result && !walk(columns, data, starts, stops)) Py_CLEAR(result);
    PyMem_Free(columns);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"parse_examples", parse_examples, METH_VARARGS, NULL}, {0}};

int add_examples(PyObject *module) { return PyModule_AddFunctions(module, methods); }
