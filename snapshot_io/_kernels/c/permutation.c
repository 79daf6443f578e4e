/* The Feistel network of _order/permutation.py, where its Python twin is. */
#include "kernels.h"

#define ROUNDS 6
#define GROUP 128

typedef struct {
    unsigned long long length, height, width, keys[ROUNDS];
    int low_bits;
} Network;

static inline uint64_t round_value(const Network *network, int round, uint64_t input) {
    uint64_t mixed = input * 0x9E3779B97F4A7C15u + network->keys[round];
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9u;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBu;
    mixed ^= mixed >> 31;
    return round % 2 ? mixed & (network->width - 1) : mixed % network->height;
}

/* The network permutes a rectangle just larger than the length, and is applied again to what lands outside. */
static uint64_t walk(const Network *network, uint64_t position) {
    do {
        uint64_t high = position >> network->low_bits, low = position & (network->width - 1);
        for (int round = 0; round < ROUNDS; round += 2) {
            high += round_value(network, round, low);
            high = MIN(high, high - network->height);
            low ^= round_value(network, round + 1, high);
        }
        position = high << network->low_bits | low;
    } while (position >= network->length);
    return position;
}

/* One round for many positions at a time, since the look-ups for a single one each wait for the last. */
static void walk_group(const Network n, const uint32_t *tables, size_t inputs, uint64_t *positions, size_t count) {
    uint32_t highs[GROUP], lows[GROUP];
    for (size_t i = 0; i < count; i++) highs[i] = positions[i] >> n.low_bits, lows[i] = positions[i] & (n.width - 1);
    for (const uint32_t *table = tables; table < tables + ROUNDS * inputs; table += 2 * inputs) {
        for (size_t i = 0; i < count; i++) {
            int32_t past = (int32_t)(highs[i] + table[lows[i]] - (uint32_t)n.height);
            highs[i] = (uint32_t)past + (past < 0 ? (uint32_t)n.height : 0);
        }
        for (size_t i = 0; i < count; i++) lows[i] ^= table[inputs + highs[i]];
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t place = (uint64_t)highs[i] << n.low_bits | lows[i];
        positions[i] = place < n.length ? place : walk(&n, place);
    }
}

/* permute_in_place(positions, length, low_bits, keys) */
static PyObject *permute_in_place(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *array;
    Network n;
    if (!PyArg_ParseTuple(args, "O!Ki(KKKKKK)", &PyArray_Type, &array, &n.length, &n.low_bits, n.keys, n.keys + 1,
                          n.keys + 2, n.keys + 3, n.keys + 4, n.keys + 5))
        return NULL;
    if (!PyArray_ISCARRAY(array) || !PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64) ||
        (unsigned)n.low_bits > 31 || (n.length - 1) >> n.low_bits >> 32)
        return PyErr_Format(PyExc_ValueError, "expected a writable array of int64, and low bits that suit the length");
    n.width = 1ull << n.low_bits, n.height = ((n.length - 1) >> n.low_bits) + 1;
    uint64_t *positions = PyArray_DATA(array), outside = 0;
    size_t count = (size_t)PyArray_SIZE(array), inputs = MAX(n.height, n.width);
    for (size_t i = 0; i < count; i++) outside |= positions[i] | (n.length - 1 - positions[i]);
    if (outside >> 63) return PyErr_Format(PyExc_IndexError, "a position is out of range");

    PyThreadState *thread = release_for(count);
    /* With enough positions, it pays to work out each round's value for every input first. */
    uint32_t *tables = count > 2 * inputs && inputs < INT32_MAX ? malloc(ROUNDS * inputs * sizeof *tables) : NULL;
    for (size_t i = 0; tables && i < ROUNDS * inputs; i++) tables[i] = round_value(&n, i / inputs, i % inputs);
    for (size_t i = 0; tables && i < count; i += GROUP)
        walk_group(n, tables, inputs, positions + i, MIN(GROUP, count - i));
    for (size_t i = 0; !tables && i < count; i++) positions[i] = walk(&n, positions[i]);
    free(tables);
    regain(thread);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"permute_in_place", permute_in_place, METH_VARARGS, NULL}, {0}};

int add_permutation(PyObject *module) { return PyModule_AddFunctions(module, methods); }
