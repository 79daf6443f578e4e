/* The loops of mixes and packs: whose turn it is (_order/mix.py), copying rows into turn (_columns/columns.py),
   and numbering the items of a row (_views/pack.py). */
#include "kernels.h"

typedef struct {
    double share;
    int64_t light, heavy;
} Fork;

static inline int64_t light_turns(const Fork *fork, int64_t turns) {
    return (int64_t)((double)turns * fork->share + 0.5);
}

/* Splits the places of a node's turns [first, first + count) between its sides, down to the sources. They stay in one
   array, where each node's lie together from begins[node] on. `spare` has room for as many. */
static void split_places(const Fork *forks, int64_t num_sources, int64_t *firsts, int64_t *begins, int64_t *counts,
                         int64_t *places, int64_t *spare) {
    for (int64_t node = 2 * num_sources - 2; node >= num_sources; node--) {
        const Fork fork = forks[node - num_sources];
        const int64_t first = firsts[node], count = counts[node], light_first = light_turns(&fork, first);
        int64_t *own = places + begins[node], light = 0, heavy = 0, before = light_first;
        for (int64_t i = 0; i < count; i++) {
            int64_t place = own[i], after = light_turns(&fork, first + i + 1), is_light = after > before;
            own[heavy] = spare[light] = place;
            light += is_light;
            heavy += !is_light;
            before = after;
        }
        memcpy(own + heavy, spare, (size_t)light * sizeof *spare);
        firsts[fork.light] = light_first, firsts[fork.heavy] = first - light_first;
        begins[fork.light] = begins[node] + heavy, begins[fork.heavy] = begins[node];
        counts[fork.light] = light, counts[fork.heavy] = heavy;
    }
}

/* deal_range(forks, start, count) -> (places, nodes), with a row of each node's first turn, begin and count. */
static PyObject *deal_range(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *packed;
    Py_ssize_t size;
    long long start, count;
    if (!PyArg_ParseTuple(args, "y#LL", &packed, &size, &start, &count)) return NULL;
    if (size % (Py_ssize_t)sizeof(Fork) || start < 0 || count < 0 || start >> 52 || count >> 40)
        return PyErr_Format(PyExc_ValueError, "these are no forks, or no range of turns");
    const int64_t num_sources = size / (Py_ssize_t)sizeof(Fork) + 1, root = 2 * num_sources - 2;
    npy_intp length = count, shape[2] = {3, root + 1};
    PyArrayObject *places = (PyArrayObject *)PyArray_SimpleNew(1, &length, NPY_INT64);
    PyArrayObject *nodes = places ? (PyArrayObject *)PyArray_ZEROS(2, shape, NPY_INT64, 0) : NULL;
    Fork *forks = nodes ? malloc((size_t)size + ((size_t)count + 1) * sizeof(int64_t)) : NULL;
    if (nodes && !forks) PyErr_NoMemory();
    if (forks) memcpy(forks, packed, (size_t)size);
    for (int64_t n = 0; forks && n < num_sources - 1; n++) {
        Fork fork = forks[n];
        bool leads_down = MIN(fork.light, fork.heavy) >= 0 && MAX(fork.light, fork.heavy) < num_sources + n;
        if (!leads_down || !(fork.share >= 0 && fork.share <= 1)) PyErr_Format(PyExc_ValueError, "a fork is wrong");
    }
    PyObject *result = NULL;
    if (!PyErr_Occurred()) {
        int64_t *own = PyArray_DATA(places), *firsts = PyArray_DATA(nodes), *counts = firsts + 2 * shape[1];
        for (int64_t i = 0; i < count; i++) own[i] = i;
        firsts[root] = start, counts[root] = count;
        PyThreadState *thread = release_for(8 * (uint64_t)count);
        split_places(forks, num_sources, firsts, firsts + shape[1], counts, own, (int64_t *)(forks + num_sources - 1));
        regain(thread);
        result = PyTuple_Pack(2, places, nodes);
    }
    free(forks);
    Py_XDECREF(places);
    Py_XDECREF(nodes);
    return result;
}

static inline bool copy_rows(char *target, size_t room, const int64_t *places, const char *rows, size_t count,
                             size_t size) {
    for (size_t i = 0; i < count; i++) {
        if ((size_t)places[i] >= room) return false;
        memcpy(target + (size_t)places[i] * size, rows + i * size, size);
    }
    return true;
}

static bool copy_runs(char *target, size_t room, const int64_t *places, const char *items, size_t num_items,
                      const int64_t *starts, const int64_t *stops, size_t count, size_t size) {
    for (size_t i = 0; i < count; i++) {
        size_t place = (size_t)places[i], start = (size_t)starts[i], stop = (size_t)stops[i];
        if (start > stop || stop > num_items || place > room || stop - start > room - place) return false;
        memcpy(target + place * size, items + start * size, (stop - start) * size);
    }
    return true;
}

/* scatter(target, places, values, starts, stops) copies row i of `values` to row places[i] of `target`. With the last
   two, the rows from starts[i] up to stops[i] go there. It returns False for arrays that it doesn't take. */
static PyObject *scatter(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *target, *places, *values, *starts = NULL, *stops = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O!|O!O!", &PyArray_Type, &target, &PyArray_Type, &places, &PyArray_Type, &values,
                          &PyArray_Type, &starts, &PyArray_Type, &stops))
        return NULL;
    const int rank = PyArray_NDIM(target);
    bool is_usual = PyArray_ISCARRAY(target) && PyArray_IS_C_CONTIGUOUS(values) && is_int64_vector(places) &&
                    (!starts || (stops && is_int64_vector(starts) && is_int64_vector(stops) &&
                                 PyArray_SIZE(starts) == PyArray_SIZE(stops))) &&
                    rank && rank == PyArray_NDIM(values) &&
                    PyArray_CompareLists(PyArray_DIMS(target) + 1, PyArray_DIMS(values) + 1, rank - 1) &&
                    PyArray_EquivArrTypes(target, values) && !PyDataType_REFCHK(PyArray_DESCR(target));
    if (!is_usual || PyArray_DIM(places, 0) != PyArray_DIM(starts ? starts : values, 0)) Py_RETURN_FALSE;
    const size_t room = (size_t)PyArray_DIM(target, 0), count = (size_t)PyArray_DIM(places, 0);
    if (!PyArray_NBYTES(values)) Py_RETURN_TRUE;
    const size_t num_rows = (size_t)PyArray_DIM(values, 0), size = (size_t)PyArray_NBYTES(values) / num_rows;
    char *to = PyArray_DATA(target);
    const char *from = PyArray_DATA(values);
    const int64_t *at = PyArray_DATA(places);
    PyThreadState *thread = release_for((uint64_t)MIN(PyArray_NBYTES(values), PyArray_NBYTES(target)));
    bool in_range;
    if (starts)
        in_range = copy_runs(to, room, at, from, num_rows, PyArray_DATA(starts), PyArray_DATA(stops), count, size);
    /* A copy of a known size is a single move. */
    else if (size == 8) in_range = copy_rows(to, room, at, from, count, 8);
    else if (size == 4) in_range = copy_rows(to, room, at, from, count, 4);
    else if (size == 1) in_range = copy_rows(to, room, at, from, count, 1);
    else in_range = copy_rows(to, room, at, from, count, size);
    regain(thread);
    if (!in_range) return PyErr_Format(PyExc_IndexError, "a row lies outside its array");
    Py_RETURN_TRUE;
}

/* ramps(firsts, steps, sizes): int32 runs end to end, each of which starts at its first value and rises by its step. */
static PyObject *ramps(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *arrays[3];
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyArray_Type, arrays, &PyArray_Type, arrays + 1, &PyArray_Type, arrays + 2))
        return NULL;
    for (int k = 0; k < 3; k++)
        if (!is_int64_vector(arrays[k]) || PyArray_SIZE(arrays[k]) != PyArray_SIZE(arrays[0]))
            return PyErr_Format(PyExc_TypeError, "expected three equally long vectors of int64");
    const int64_t *firsts = PyArray_DATA(arrays[0]), *steps = PyArray_DATA(arrays[1]), *sizes = PyArray_DATA(arrays[2]);
    npy_intp count = PyArray_SIZE(arrays[0]), total = 0;
    for (npy_intp run = 0; run < count; run++) {
        if (sizes[run] < 0 || sizes[run] > NPY_MAX_INTP - total)
            return PyErr_Format(PyExc_ValueError, "a size is wrong");
        total += sizes[run];
    }
    PyArrayObject *result = (PyArrayObject *)PyArray_SimpleNew(1, &total, NPY_INT32);
    uint32_t *next = result ? PyArray_DATA(result) : NULL;
    for (npy_intp run = 0; result && run < count; next += sizes[run++]) {
        uint32_t value = (uint32_t)firsts[run], step = (uint32_t)steps[run];
        for (int64_t i = 0, size = sizes[run]; i < size; i++, value += step) next[i] = value;
    }
    return (PyObject *)result;
}

static PyMethodDef methods[] = {
    {"deal_range", deal_range, METH_VARARGS, NULL},
    {"ramps", ramps, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {0},
};

int add_interleaving(PyObject *module) { return PyModule_AddFunctions(module, methods); }
