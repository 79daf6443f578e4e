/* Parsing Examples and SequenceExamples into a column for each feature. One walk measures the columns, and a second
   one fills them. */
#include "wire.h"

enum { NO_KIND = 0, FIELD_1 = 0x0A, FIELD_2 = 0x12, BYTES_LIST = 0x0A, FLOAT_LIST = 0x12, INT64_LIST = 0x1A };
#define MOST_NAMES 10000 /* MAX_FEATURES */
#define SLOTS 32768

/* The Features of one name in the context, or in the feature lists. The arrays are NULL during the first walk. */
typedef struct {
    Span name;
    bool is_list;
    npy_intp last_row, num_rows, num_features, num_bytes, num_strings, num_floats, num_integers;
    int64_t *rows, *lengths, *counts, *bounds;
    uint8_t *kinds, *bytes, *floats;
    uint64_t *integers;
} Column;

typedef struct {
    uint16_t slots[SLOTS]; /* The number of a column, counted from 1. */
    Column all[MOST_NAMES];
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

static Column *column_named(Columns *columns, Span name, bool is_list) {
    for (uint32_t probe = checksum(0, name.at, size_of(name));; probe++) {
        uint16_t *slot = columns->slots + probe % SLOTS;
        if (!*slot) {
            if (columns->count == MOST_NAMES) return NULL;
            columns->all[columns->count] = (Column){.name = name, .is_list = is_list, .last_row = -1};
            *slot = (uint16_t)++columns->count;
        }
        Column *column = columns->all + *slot - 1;
        if (column->is_list != is_list || size_of(column->name) != size_of(name)) continue;
        if (!memcmp(column->name.at, name.at, size_of(name))) return column;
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

/* The result is the number of values, or -1. */
static npy_intp add_values(Column *column, uint8_t kind, Span list) {
    uint32_t count = 0;
    if (kind == BYTES_LIST) {
        for (Span string; size_of(list); column->num_bytes += size_of(string), column->num_strings++, count++) {
            if (!take_field(&list, FIELD_1, &string)) return -1;
            if (!column->rows) continue;
            memcpy(column->bytes + column->num_bytes, string.at, size_of(string));
            column->bounds[column->num_strings + 1] = column->num_bytes + size_of(string);
        }
        return count;
    }
    if (!enter(&list, FIELD_1)) return -1;
    if (!size_of(list)) return 0;
    if (kind == FLOAT_LIST) {
        if (size_of(list) % 4) return -1;
        if (column->rows) memcpy(column->floats + 4 * column->num_floats, list.at, size_of(list));
        column->num_floats += size_of(list) / 4;
        return size_of(list) / 4;
    }
    if (list.end[-1] > 127) return -1;
    if (column->rows && !read_varints(list, column->integers + column->num_integers)) return -1;
    for (size_t k = 0; k < size_of(list); k++) count += list.at[k] < 128;
    column->num_integers += count;
    return count;
}

static inline bool add_feature(Column *column, Span feature) {
    uint8_t kind = size_of(feature) ? *feature.at : NO_KIND;
    if (size_of(feature) && kind != BYTES_LIST && kind != FLOAT_LIST && kind != INT64_LIST) return false;
    npy_intp count = enter(&feature, kind) ? add_values(column, kind, feature) : -1, at = column->num_features++;
    if (column->rows) column->kinds[at] = kind, column->counts[at] = count;
    return count >= 0;
}

/* Take the context or the feature lists from the start of a record, if they are there. */
static inline bool add_map(Columns *columns, Span *record, bool is_list, npy_intp row) {
    uint8_t tag = is_list ? FIELD_2 : FIELD_1;
    Span map, entry, name, value, step;
    if (!size_of(*record) || *record->at != tag) return true;
    if (!take_field(record, tag, &map)) return false;
    while (size_of(map)) {
        if (!take_field(&map, FIELD_1, &entry) || !take_field(&entry, FIELD_1, &name)) return false;
        if (!take_field(&entry, FIELD_2, &value) || size_of(entry)) return false;
        Column *column = column_named(columns, name, is_list);
        if (!column || column->last_row == row) return false;
        npy_intp before = column->num_features, at = column->num_rows++;
        if (!is_list && !add_feature(column, value)) return false;
        while (is_list && size_of(value))
            if (!take_field(&value, FIELD_1, &step) || !add_feature(column, step)) return false;
        column->last_row = row;
        if (column->rows) column->rows[at] = row;
        if (column->rows && is_list) column->lengths[at] = column->num_features - before;
    }
    return true;
}

static bool add_example(Columns *columns, Span record, npy_intp row) {
    if (size_of(record) > INT32_MAX) return false;
    return add_map(columns, &record, false, row) && add_map(columns, &record, true, row) && !size_of(record);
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
    enum { ARRAYS = 8 };
    npy_intp rows = column->num_rows, features = column->num_features;
    npy_intp sizes[ARRAYS] = {rows, column->is_list * rows, features, features, column->num_bytes,
                              column->num_strings + 1, column->num_floats, column->num_integers};
    int types[ARRAYS] = {NPY_INT64, NPY_INT64, NPY_UINT8, NPY_INT64, NPY_UINT8, NPY_INT64, NPY_FLOAT32, NPY_INT64};
    PyObject *name = PyBytes_FromStringAndSize((const char *)column->name.at, size_of(column->name));
    PyObject *result = name ? Py_BuildValue("[Ni]", name, column->is_list) : NULL;
    void *data[ARRAYS];
    for (int k = 0; result && k < ARRAYS; k++) {
        PyObject *array = PyArray_SimpleNew(1, sizes + k, types[k]);
        if (array && !PyList_Append(result, array)) data[k] = PyArray_DATA((PyArrayObject *)array);
        else Py_CLEAR(result);
        Py_XDECREF(array);
    }
    if (!result) return NULL;
    *column = (Column){.name = column->name, .is_list = column->is_list, .last_row = -1,
                       .rows = data[0], .lengths = data[1], .kinds = data[2], .counts = data[3],
                       .bytes = data[4], .bounds = data[5], .floats = data[6], .integers = data[7]};
    column->bounds[0] = 0;
    return result;
}

/* (data, starts, stops): None, or for each column
   [name, is_list, rows, lengths, kinds, counts, the strings' bytes, their bounds, floats, integers].
   Both walks must see the same, so `data` is bytes, and nobody else may hold the two arrays. */
static PyObject *parse_examples(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *data;
    PyArrayObject *starts, *stops;
    if (!PyArg_ParseTuple(args, "SO!O!", &data, &PyArray_Type, &starts, &PyArray_Type, &stops)) return NULL;
    if (!is_int64_vector(starts) || !is_int64_vector(stops) || PyArray_SIZE(starts) != PyArray_SIZE(stops))
        Py_RETURN_NONE;
    Columns *columns = PyMem_Malloc(sizeof(Columns));
    if (!columns) return PyErr_NoMemory();
    memset(columns->slots, 0, sizeof(columns->slots));
    columns->count = 0;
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
