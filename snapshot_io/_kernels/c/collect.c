/* Collecting elements. An Adder does what a collector's `add` does, in that collector's own lists and buffers.
 *
 * It knows only the usual values, by their exact types, and gives any other to the collector. So any call may run a
 * user's code, which may change the containers that are being read: whatever is used across a call is owned.
 */
#include "kernels.h"

#include <numpy/arrayscalars.h>
#include <stddef.h>
#include <structmember.h>

/* Getting the GIL back can take 5 ms in a busy program, so it is given up no more than about once for each block. */
#define LONG_COPY_BYTES (1 << 20)
#define MAX_FIRST_CAPACITY (4 << 20)
/* Only the interpreter sees that another thread has asked for the GIL, so `fill` goes back to it this often. */
#define ELEMENTS_PER_CALL 256
#define MAX_KNOWN_SHAPES 4096

/* Pieces: byte strings that are joined as they come. */

typedef struct {
    PyObject_HEAD
    PyObject *bytes, *ends; /* Bytearrays, with room to spare. The second has an int64 for each piece. */
    Py_ssize_t count, size, last_size;
} Pieces;

static PyTypeObject PiecesType;

static int reserve(PyObject *bytes, Py_ssize_t needed, Py_ssize_t likely) {
    Py_ssize_t capacity = PyByteArray_GET_SIZE(bytes);
    return needed <= capacity ? 0 : PyByteArray_Resize(bytes, MAX(needed, MAX(2 * capacity, likely)));
}

/* Where the next piece goes. It counts only after `end_piece`. */
static char *start_piece(Pieces *self, Py_ssize_t size) {
    Py_ssize_t likely = MIN(self->last_size + self->last_size / 8, MAX_FIRST_CAPACITY);
    if (reserve(self->bytes, self->size + size, likely) < 0 || reserve(self->ends, 8 * self->count + 8, 0) < 0)
        return NULL;
    return PyByteArray_AS_STRING(self->bytes) + self->size;
}

static Py_ssize_t end_piece(Pieces *self, Py_ssize_t size) {
    self->size += size;
    memcpy(PyByteArray_AS_STRING(self->ends) + 8 * self->count++, &self->size, 8);
    return size;
}

static Py_ssize_t add_piece(Pieces *self, const void *data, Py_ssize_t size) {
    char *place = start_piece(self, size);
    if (!place) return -1;
    PyThreadState *thread = size >= LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;
    if (size) memcpy(place, data, size);
    if (thread) PyEval_RestoreThread(thread);
    return end_piece(self, size);
}

static PyObject *pieces_from(PyObject *bytes, PyObject *ends) {
    Pieces *self = bytes && ends ? (Pieces *)PyType_GenericAlloc(&PiecesType, 0) : NULL;
    if (self) self->bytes = Py_NewRef(bytes), self->ends = Py_NewRef(ends);
    Py_XDECREF(bytes);
    Py_XDECREF(ends);
    return (PyObject *)self;
}

static PyObject *pieces_new(PyTypeObject *Py_UNUSED(type), PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    return pieces_from(PyByteArray_FromStringAndSize(NULL, 0), PyByteArray_FromStringAndSize(NULL, 0));
}

static PyObject *pieces_deepcopy(PyObject *object, PyObject *Py_UNUSED(memo)) {
    Pieces *self = (Pieces *)object;
    Pieces *copy = (Pieces *)pieces_from(PyByteArray_FromObject(self->bytes), PyByteArray_FromObject(self->ends));
    if (copy) copy->count = self->count, copy->size = self->size;
    return (PyObject *)copy;
}

static void pieces_dealloc(PyObject *self) {
    Py_DECREF(((Pieces *)self)->bytes);
    Py_DECREF(((Pieces *)self)->ends);
    PyObject_Free(self);
}

static PyObject *pieces_append(PyObject *self, PyObject *data) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0) return NULL;
    Py_ssize_t size = add_piece((Pieces *)self, view.buf, view.len);
    PyBuffer_Release(&view);
    return size < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *pieces_truncate(PyObject *object, PyObject *number) {
    Pieces *self = (Pieces *)object;
    size_t count = PyLong_AsSize_t(number);
    if (PyErr_Occurred()) return NULL;
    self->count = (Py_ssize_t)MIN(count, (size_t)self->count), self->size = 0;
    if (self->count) memcpy(&self->size, PyByteArray_AS_STRING(self->ends) + 8 * (self->count - 1), 8);
    Py_RETURN_NONE;
}

static PyObject *pieces_ends(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBytes_FromStringAndSize(PyByteArray_AS_STRING(((Pieces *)self)->ends), 8 * ((Pieces *)self)->count);
}

static PyObject *pieces_drain(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Pieces *self = (Pieces *)object;
    PyObject *joined = self->bytes;
    PyObject *fresh = PyByteArray_Resize(joined, self->size) < 0 ? NULL : PyByteArray_FromStringAndSize(NULL, 0);
    if (!fresh) return NULL;
    self->bytes = fresh, self->last_size = self->size, self->count = self->size = 0;
    return joined;
}

static PyMethodDef pieces_methods[] = {
    {"append", pieces_append, METH_O, NULL},
    {"truncate", pieces_truncate, METH_O, NULL},
    {"ends", pieces_ends, METH_NOARGS, NULL},
    {"drain", pieces_drain, METH_NOARGS, NULL},
    {"__deepcopy__", pieces_deepcopy, METH_O, NULL},
    {0},
};

static PyTypeObject PiecesType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "snapshot_io._kernels._compiled.Pieces",
    .tp_basicsize = sizeof(Pieces),
    .tp_new = pieces_new,
    .tp_dealloc = pieces_dealloc,
    .tp_methods = pieces_methods,
};

/* Adders. Each function gives the value's size in bytes, or -1 with an error set. */

typedef struct Adder Adder;
typedef Py_ssize_t AddFunction(Adder *, PyObject *);
struct Adder {
    PyObject_HEAD
    vectorcallfunc call;
    AddFunction *add;
    PyObject *arguments, *last_shape, *late_inner; /* These are owned. The others are borrowed from `arguments`. */
    PyObject *fallback, *list, *inner, *known_shapes, *spec_shape, *keys, *optional, *locate, *absent;
    Pieces *pieces;
    PyArray_Descr *dtype;
    PyTypeObject *string_type;
    int number_kind; /* numpy's letter if Python's numbers are taken, '-' if only numpy's are, and else a space. */
    Py_ssize_t item_bytes, low, high, max_items;
};

static PyTypeObject AdderType;

/* `adder` may also be a collector's own `add`. */
static Py_ssize_t add_with(PyObject *adder, PyObject *value) {
    if (Py_IS_TYPE(adder, &AdderType)) return ((Adder *)adder)->add((Adder *)adder, value);
    PyObject *result = PyObject_CallOneArg(adder, value);
    Py_ssize_t size = result ? PyLong_AsSsize_t(result) : -1;
    Py_XDECREF(result);
    if (size < 0 && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a collector gave a negative size");
    return MAX(size, -1);
}

/* Put a number in the first bytes of `bits`, if it plainly keeps its value in the dtype. No Python code runs. */
static inline bool number_bits(const Adder *self, PyObject *value, uint64_t *bits) {
    double real;
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow || whole < self->low || whole > self->high) return false;
        *bits = (uint64_t)whole, real = (double)whole;
        if (self->number_kind != 'f') return true;
    } else if (PyFloat_CheckExact(value) && self->number_kind == 'f') {
        real = PyFloat_AS_DOUBLE(value);
    } else if (PyBool_Check(value) && self->number_kind == 'b') {
        *bits = value == Py_True;
        return true;
    } else {
        if (!Py_IS_TYPE(value, self->dtype->typeobj) || self->number_kind == ' ') return false;
        memcpy(bits, (char *)value + offsetof(PyByteScalarObject, obval), self->item_bytes);
        return true;
    }
    if (self->item_bytes == 8) {
        memcpy(bits, &real, 8);
        return true;
    }
    float narrow = (float)real;
    memcpy(bits, &narrow, 4);
    return narrow == real;
}

static Py_ssize_t add_scalar(Adder *self, PyObject *value) {
    uint64_t bits = 0;
    if (!number_bits(self, value, &bits)) return add_with(self->fallback, value);
    char *place = start_piece(self->pieces, 8);
    if (!place) return -1;
    memcpy(place, &bits, 8); /* One store for every width. The next piece overwrites the surplus. */
    return end_piece(self->pieces, self->item_bytes);
}

static bool is_last_shape(const Adder *self, int rank, const npy_intp *sizes) {
    if (!self->last_shape || PyTuple_GET_SIZE(self->last_shape) != rank) return false;
    for (int axis = 0; axis < rank; axis++)
        if (PyLong_AsSsize_t(PyTuple_GET_ITEM(self->last_shape, axis)) != sizes[axis]) return false;
    return true;
}

/* Whether the spec has this rank and allows these sizes, and the array is neither empty nor too large. */
static bool plainly_fits(const Adder *self, int rank, const npy_intp *sizes) {
    if (!self->spec_shape || !PyTuple_CheckExact(self->spec_shape) || PyTuple_GET_SIZE(self->spec_shape) != rank)
        return false;
    Py_ssize_t room = self->max_items;
    for (int axis = 0; axis < rank; axis++) {
        PyObject *size = PyTuple_GET_ITEM(self->spec_shape, axis);
        if (!sizes[axis] || (size != Py_None && (!PyLong_CheckExact(size) || PyLong_AsSsize_t(size) != sizes[axis])))
            return false;
        room /= sizes[axis];
    }
    return room > 0;
}

/* Whether the collector would pass this shape, which then is `last_shape`; or -1. No Python code runs. */
static int is_known_shape(Adder *self, int rank, const npy_intp *sizes) {
    if (is_last_shape(self, rank, sizes)) return 1;
    int collects_garbage = PyGC_Disable();
    PyObject *shape = PyArray_IntTupleFromIntp(rank, sizes);
    if (collects_garbage) PyGC_Enable();
    PyObject *known = shape ? PyDict_GetItemWithError(self->known_shapes, shape) : NULL;
    if (!known && !PyErr_Occurred() && plainly_fits(self, rank, sizes)) {
        bool has_room = PyDict_GET_SIZE(self->known_shapes) < MAX_KNOWN_SHAPES;
        known = has_room ? PyDict_SetDefault(self->known_shapes, shape, shape) : shape;
    }
    bool is_known = known && PyTuple_CheckExact(known);
    if (is_known) Py_XSETREF(self->last_shape, Py_NewRef(known));
    Py_XDECREF(shape);
    return PyErr_Occurred() ? -1 : is_known;
}

static Py_ssize_t add_list_of_numbers(Adder *self, PyObject *list) {
    npy_intp count = PyList_GET_SIZE(list);
    int is_known = is_known_shape(self, 1, &count);
    if (is_known <= 0) return is_known ? -1 : add_with(self->fallback, list);
    char *place = start_piece(self->pieces, count * self->item_bytes + 8);
    if (!place) return -1;
    for (npy_intp at = 0; at < count; at++, place += self->item_bytes) {
        PyObject *item = PyList_GET_ITEM(list, at);
        uint64_t bits = 0;
        /* A mixture of types has rules of its own. */
        if (!Py_IS_TYPE(item, Py_TYPE(PyList_GET_ITEM(list, 0))) || !number_bits(self, item, &bits))
            return add_with(self->fallback, list);
        memcpy(place, &bits, 8);
    }
    return PyList_Append(self->list, self->last_shape) < 0 ? -1 : end_piece(self->pieces, count * self->item_bytes);
}

static Py_ssize_t add_array(Adder *self, PyObject *value) {
    if (PyList_CheckExact(value)) return add_list_of_numbers(self, value);
    PyArrayObject *array = (PyArrayObject *)value;
    bool is_plain = PyArray_CheckExact(value) && PyArray_IS_C_CONTIGUOUS(array) &&
                    (PyArray_DESCR(array) == self->dtype || PyArray_EquivTypes(PyArray_DESCR(array), self->dtype));
    int is_known = is_plain ? is_known_shape(self, PyArray_NDIM(array), PyArray_DIMS(array)) : 0;
    if (is_known <= 0) return is_known ? -1 : add_with(self->fallback, value);
    if (PyList_Append(self->list, self->last_shape) < 0) return -1;
    return add_piece(self->pieces, PyArray_DATA(array), PyArray_NBYTES(array));
}

static Py_ssize_t add_string(Adder *self, PyObject *value) {
    Py_ssize_t length = Py_IS_TYPE(value, self->string_type) ? PyObject_Length(value) : -2;
    if (length == -2) return add_with(self->fallback, value);
    return length < 0 || PyList_Append(self->list, value) < 0 ? -1 : length + self->item_bytes;
}

/* A tuple with a value for each of a record's fields. A record's fallback does only this much. */
static PyObject *members_of(Adder *self, PyObject *value) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->inner), found = 0, at = 0;
    if (self->keys == Py_None) {
        if (PyTuple_CheckExact(value) && PyTuple_GET_SIZE(value) == count) return Py_NewRef(value);
    } else if (PyDict_CheckExact(value)) {
        PyObject *members = PyTuple_New(count);
        if (!members) return NULL;
        for (; at < count; at++) {
            PyObject *member = PyDict_GetItemWithError(value, PyTuple_GET_ITEM(self->keys, at));
            if (!member && (PyErr_Occurred() || PyTuple_GET_ITEM(self->optional, at) != Py_True)) break;
            found += member != NULL;
            PyTuple_SET_ITEM(members, at, Py_NewRef(member ? member : self->absent));
        }
        if (at == count && found == PyDict_GET_SIZE(value)) return members;
        Py_DECREF(members);
        if (PyErr_Occurred()) return NULL;
    }
    PyObject *members = PyObject_CallOneArg(self->fallback, value);
    if (!members || (PyTuple_CheckExact(members) && PyTuple_GET_SIZE(members) == count)) return members;
    Py_DECREF(members);
    return PyErr_Format(PyExc_ValueError, "expected a tuple of %zd members", count);
}

/* Let the collector note in the current error which field it is about. */
static void locate_error(Adder *self, Py_ssize_t field) {
    PyObject *kind, *error, *trace;
    PyErr_Fetch(&kind, &error, &trace);
    PyErr_NormalizeException(&kind, &error, &trace);
    PyObject *result = PyObject_CallFunction(self->locate, "On", error, field);
    if (result) PyErr_Restore(Py_NewRef(kind), Py_NewRef(error), Py_XNewRef(trace));
    Py_XDECREF(result);
    Py_DECREF(kind);
    Py_DECREF(error);
    Py_XDECREF(trace);
}

static Py_ssize_t add_record(Adder *self, PyObject *value) {
    PyObject *members = members_of(self, value);
    if (!members) return -1;
    Py_ssize_t total = 0;
    for (Py_ssize_t at = 0; total >= 0 && at < PyTuple_GET_SIZE(members); at++) {
        Py_ssize_t size = add_with(PyTuple_GET_ITEM(self->inner, at), PyTuple_GET_ITEM(members, at));
        if (size < 0) locate_error(self, at);
        total = size < 0 ? -1 : total + size;
    }
    Py_DECREF(members);
    return total;
}

static Py_ssize_t add_list(Adder *self, PyObject *value) {
    if (!PyList_CheckExact(value) || PyList_GET_SIZE(value) > self->high) return add_with(self->fallback, value);
    PyObject *items = PyList_AsTuple(value);
    if (!items) return -1;
    Py_ssize_t total = sizeof(int64_t);
    for (Py_ssize_t at = 0; total >= 0 && at < PyTuple_GET_SIZE(items); at++) {
        Py_ssize_t size = add_with(self->inner, PyTuple_GET_ITEM(items, at));
        total = size < 0 ? -1 : total + size;
    }
    PyObject *length = total < 0 ? NULL : PyLong_FromSsize_t(PyTuple_GET_SIZE(items));
    if (!length || PyList_Append(self->list, length) < 0) total = -1;
    Py_XDECREF(length);
    Py_DECREF(items);
    return total;
}

static bool is_surely_present(PyObject *value) {
    return PyUnicode_CheckExact(value) || PyFloat_CheckExact(value) || PyLong_CheckExact(value) ||
           PyDict_CheckExact(value) || PyList_CheckExact(value) || PyArray_CheckExact(value) || PyBool_Check(value) ||
           PyBytes_CheckExact(value) || PyTuple_CheckExact(value) || PyArray_IsScalar(value, Generic);
}

static Py_ssize_t add_nullable(Adder *self, PyObject *value) {
    enum { IS_NONE, IS_PRESENT, IS_ABSENT };
    char state = value == Py_None ? IS_NONE : value == self->absent ? IS_ABSENT : IS_PRESENT;
    Py_ssize_t size = 0;
    if (state == IS_PRESENT) {
        if (!is_surely_present(value)) return add_with(self->fallback, value);
        if (!self->late_inner && !(self->late_inner = PyObject_CallNoArgs(self->inner))) return -1;
        if ((size = add_with(self->late_inner, value)) < 0) return -1;
    }
    Py_ssize_t count = PyByteArray_GET_SIZE(self->list);
    if (PyByteArray_Resize(self->list, count + 1) < 0) return -1;
    PyByteArray_AS_STRING(self->list)[count] = state;
    return size + 1;
}

static PyObject *adder_call(PyObject *self, PyObject *const *args, size_t count, PyObject *keywords) {
    if (PyVectorcall_NARGS(count) != 1 || keywords) return PyErr_Format(PyExc_TypeError, "expected one value");
    Py_ssize_t size = add_with(self, args[0]);
    return size < 0 ? NULL : PyLong_FromSsize_t(size);
}

static bool is_tuple_like(PyObject *tuple, PyObject *other) {
    return PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == PyTuple_GET_SIZE(other);
}

/* The arguments are a kind, a fallback, and the parts of the collector. See the `adder` methods in _schema. */
static bool read_arguments(Adder *a, PyObject *args) {
    const char *kind = PyTuple_GET_SIZE(args) ? PyUnicode_AsUTF8(PyTuple_GET_ITEM(args, 0)) : NULL;
    if (!kind) return false;
#define READ(name, function, format, ...) \
    (!strcmp(kind, name) && (a->add = function, PyArg_ParseTuple(args, "sO" format, &kind, &a->fallback, __VA_ARGS__)))
#define NUMBERS \
    &PiecesType, &a->pieces, &PyArrayDescr_Type, &a->dtype, &a->number_kind, &a->item_bytes, &a->low, &a->high
    if (READ("scalar", add_scalar, "O!O!Cnnn", NUMBERS) ||
        READ("array", add_array, "O!O!CnnnO!O!|On", NUMBERS, &PyList_Type, &a->list, &PyDict_Type, &a->known_shapes,
             &a->spec_shape, &a->max_items))
        return a->item_bytes >= 0 && a->item_bytes <= 8;
    if (READ("record", add_record, "O!OOOO", &PyTuple_Type, &a->inner, &a->keys, &a->optional, &a->absent, &a->locate))
        return is_tuple_like(a->optional, a->inner) && (a->keys == Py_None || is_tuple_like(a->keys, a->inner));
    return READ("string", add_string, "O!O!n", &PyList_Type, &a->list, &PyType_Type, &a->string_type, &a->item_bytes) ||
           READ("list", add_list, "O!On", &PyList_Type, &a->list, &a->inner, &a->high) ||
           READ("nullable", add_nullable, "YOO", &a->list, &a->inner, &a->absent);
}

static PyObject *adder_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Adder *self = (Adder *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->call = adder_call, self->arguments = Py_NewRef(args);
    if (read_arguments(self, args)) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_TypeError, "these arguments describe no collector");
}

static void adder_dealloc(PyObject *self) {
    Py_DECREF(((Adder *)self)->arguments);
    Py_XDECREF(((Adder *)self)->last_shape);
    Py_XDECREF(((Adder *)self)->late_inner);
    PyObject_Free(self);
}

static PyTypeObject AdderType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "snapshot_io._kernels._compiled.Adder",
    .tp_basicsize = sizeof(Adder),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Adder, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = adder_new,
    .tp_dealloc = adder_dealloc,
};

/* Tally: the counts of the writer's open block, which are right whenever Python code runs. */

typedef struct {
    PyObject_HEAD
    Py_ssize_t in_collector, bytes;
    char is_sealed;
} Tally;

/* Accept some elements. The result says whether they have filled the block, and is None if they have run out.
 * One that can't be accepted here is put in `left`, also when its collector raises. */
static PyObject *tally_fill(PyObject *object, PyObject *args) {
    Tally *self = (Tally *)object;
    PyObject *elements, *adder, *left;
    Py_ssize_t max_size, full_at, max_count;
    if (!PyArg_ParseTuple(args, "OOO!nnn", &elements, &adder, &PyList_Type, &left, &max_size, &full_at, &max_count))
        return NULL;
    if (!PyIter_Check(elements)) return PyErr_Format(PyExc_TypeError, "expected an iterator");
    for (int taken = 0; taken < ELEMENTS_PER_CALL; taken++) {
        PyObject *element = PyErr_CheckSignals() < 0 ? NULL : PyIter_Next(elements);
        if (!element) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        Py_ssize_t size = self->is_sealed ? 0 : add_with(adder, element);
        if (size < 0 || size > max_size || self->is_sealed) {
            int status = PyList_Append(left, element);
            Py_DECREF(element);
            return size < 0 || status < 0 ? NULL : Py_NewRef(Py_False);
        }
        self->in_collector++, self->bytes += size;
        Py_DECREF(element);
        if (self->bytes + size > full_at || self->in_collector >= max_count) Py_RETURN_TRUE;
    }
    Py_RETURN_FALSE;
}

static PyMemberDef tally_members[] = {
    {"in_collector", T_PYSSIZET, offsetof(Tally, in_collector), 0, NULL},
    {"bytes", T_PYSSIZET, offsetof(Tally, bytes), 0, NULL},
    {"is_sealed", T_BOOL, offsetof(Tally, is_sealed), 0, NULL},
    {0},
};

static PyMethodDef tally_methods[] = {{"fill", tally_fill, METH_VARARGS, NULL}, {0}};

static PyTypeObject TallyType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "snapshot_io._kernels._compiled.Tally",
    .tp_basicsize = sizeof(Tally),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_members = tally_members,
    .tp_methods = tally_methods,
};

int add_collecting(PyObject *module) {
    if (PyModule_AddType(module, &PiecesType) < 0 || PyModule_AddType(module, &AdderType) < 0) return -1;
    return PyModule_AddType(module, &TallyType);
}
