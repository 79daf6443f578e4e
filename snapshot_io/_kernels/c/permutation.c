/* The Feistel network of _order/permutation.py, where its Python twin is. */
#include "kernels.h"

#define ROUNDS 6
#define GROUP 128

typedef struct {
    uint64_t length, height, width, keys[ROUNDS];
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
static void walk_group(const Network *network, uint32_t *const tables[ROUNDS], uint64_t *positions, size_t count) {
    uint32_t highs[GROUP], lows[GROUP];
    const uint64_t length = network->length;
    const uint32_t height = (uint32_t)network->height, low_mask = (uint32_t)network->width - 1;
    const int low_bits = network->low_bits;
    for (size_t i = 0; i < count; i++) {
        highs[i] = (uint32_t)(positions[i] >> low_bits);
        lows[i] = (uint32_t)positions[i] & low_mask;
    }
    for (int round = 0; round < ROUNDS; round += 2) {
        const uint32_t *added = tables[round], *flipped = tables[round + 1];
        for (size_t i = 0; i < count; i++) {
            int32_t past = (int32_t)(highs[i] + added[lows[i]] - height);
            highs[i] = (uint32_t)past + (past < 0 ? height : 0);
        }
        for (size_t i = 0; i < count; i++) lows[i] ^= flipped[highs[i]];
    }
    uint64_t any_outside = 0;
    for (size_t i = 0; i < count; i++) {
        positions[i] = (uint64_t)highs[i] << low_bits | lows[i];
        any_outside |= length - 1 - positions[i];
    }
    for (size_t i = 0; any_outside >> 63 && i < count; i++)
        if (positions[i] >= length) positions[i] = walk(network, positions[i]);
}

/* False, with nothing changed, if a position is out of range. */
static bool permute_all(const Network *network, uint64_t *positions, size_t count) {
    uint64_t any_outside = 0;
    for (size_t i = 0; i < count; i++) any_outside |= positions[i] | (network->length - 1 - positions[i]);
    if (any_outside >> 63) return false;
    /* With enough positions, it pays to work out each round's value for every input first. */
    size_t entries = network->height + network->width;
    uint32_t *memory = count > entries && entries < INT32_MAX ? malloc(ROUNDS / 2 * entries * sizeof *memory) : NULL;
    if (!memory) {
        for (size_t i = 0; i < count; i++) positions[i] = walk(network, positions[i]);
        return true;
    }
    uint32_t *tables[ROUNDS], *next = memory;
    for (int round = 0; round < ROUNDS; round++) {
        tables[round] = next;
        uint64_t inputs = round % 2 ? network->height : network->width;
        for (uint64_t input = 0; input < inputs; input++) *next++ = (uint32_t)round_value(network, round, input);
    }
    for (size_t i = 0; i < count; i += GROUP) walk_group(network, tables, positions + i, MIN(GROUP, count - i));
    free(memory);
    return true;
}

/* permute_in_place(positions, length, low_bits, keys) */
static PyObject *permute_in_place(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *positions;
    long long length;
    int low_bits;
    unsigned long long k[ROUNDS];
    if (!PyArg_ParseTuple(args, "O!Li(KKKKKK)", &PyArray_Type, &positions, &length, &low_bits, &k[0], &k[1], &k[2],
                          &k[3], &k[4], &k[5]))
        return NULL;
    if (!PyArray_ISCARRAY(positions) || !PyArray_EquivTypenums(PyArray_TYPE(positions), NPY_INT64))
        return PyErr_Format(PyExc_TypeError, "positions must be a writable, contiguous array of int64");
    if (length < 1 || low_bits < 0 || low_bits > 31 || (length - 1) >> low_bits >> 32)
        return PyErr_Format(PyExc_ValueError, "no network has %d low bits for %lld", low_bits, length);
    Network network = {.length = (uint64_t)length, .width = (uint64_t)1 << low_bits, .low_bits = low_bits};
    network.height = ((network.length - 1) >> low_bits) + 1;
    for (int round = 0; round < ROUNDS; round++) network.keys[round] = k[round];

    size_t count = (size_t)PyArray_SIZE(positions);
    /* Getting the GIL back can take longer than a short call does. */
    PyThreadState *thread = count > 50000 ? PyEval_SaveThread() : NULL;
    bool in_range = permute_all(&network, PyArray_DATA(positions), count);
    if (thread) PyEval_RestoreThread(thread);
    if (!in_range) return PyErr_Format(PyExc_IndexError, "a position is not in range(%lld)", length);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"permute_in_place", permute_in_place, METH_VARARGS, NULL}, {0}};

int add_permutation(PyObject *module) { return PyModule_AddFunctions(module, methods); }
