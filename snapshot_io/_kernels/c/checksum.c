/* CRC32C. The crc32c package has no C interface, and the kernels check pages without the GIL. */
#include "kernels.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define STEP_WORD _mm_crc32_u64
#define STEP_BYTE _mm_crc32_u8
#define HAS_HARDWARE __builtin_cpu_supports("sse4.2")
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HARDWARE
#define STEP_WORD __crc32cd
#define STEP_BYTE __crc32cb
#define HAS_HARDWARE true
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define STEP_WORD __crc32cd
#define STEP_BYTE __crc32cb
#define HAS_HARDWARE (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

/* Runs of bytes are taken three stripes at a time. Only long ones let the processor fetch ahead from memory. */
enum { LONG_STRIPE = 16384, STRIPE_SIZES = 2 };
static const size_t stripes[STRIPE_SIZES] = {LONG_STRIPE, 512};

static uint32_t table[8][256];
static uint32_t past_stripe[STRIPE_SIZES][4][256]; /* What each byte of a CRC adds to the CRC one stripe later. */
static bool has_hardware;

static inline uint64_t word_at(const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    return word;
}

static uint32_t in_software(uint32_t crc, const uint8_t *data, size_t size) {
    crc = ~crc;
    for (; size >= 8; size -= 8, data += 8) {
        uint64_t word = word_at(data) ^ crc;
        crc = 0;
        for (int k = 0; k < 8; k++) crc ^= table[7 - k][(word >> 8 * k) & 255];
    }
    while (size--) crc = table[0][(crc ^ *data++) & 255] ^ crc >> 8;
    return ~crc;
}

#ifdef HARDWARE
HARDWARE static uint32_t in_hardware(uint32_t crc, const uint8_t *data, size_t size) {
    uint64_t state = (uint32_t)~crc;
    for (; size >= 8; size -= 8, data += 8) state = STEP_WORD(state, word_at(data));
    while (size--) state = STEP_BYTE((uint32_t)state, *data++);
    return ~(uint32_t)state;
}

HARDWARE static void three_in_hardware(uint32_t crcs[3], const uint8_t *const data[3], size_t size) {
    uint64_t a = (uint32_t)~crcs[0], b = (uint32_t)~crcs[1], c = (uint32_t)~crcs[2];
    for (size_t at = 0; at < size; at += 8) {
        a = STEP_WORD(a, word_at(data[0] + at));
        b = STEP_WORD(b, word_at(data[1] + at));
        c = STEP_WORD(c, word_at(data[2] + at));
    }
    crcs[0] = ~(uint32_t)a, crcs[1] = ~(uint32_t)b, crcs[2] = ~(uint32_t)c;
}
#else
#define HAS_HARDWARE false
#define in_hardware in_software
#define three_in_hardware(crcs, data, size)
#endif

uint32_t checksum(uint32_t crc, const uint8_t *data, size_t size) {
    if (!has_hardware) return in_software(crc, data, size);
    for (int n = 0; n < STRIPE_SIZES; n++)
        for (size_t stripe = stripes[n]; size >= 3 * stripe; size -= 3 * stripe, data += 3 * stripe) {
            uint32_t crcs[3] = {crc};
            three_in_hardware(crcs, ((const uint8_t *[]){data, data + stripe, data + 2 * stripe}), stripe);
            for (int next = 1; next < 3; next++)
                for (int k = 0; k < 4; k++) crcs[next] ^= past_stripe[n][k][crcs[next - 1] >> 8 * k & 255];
            crc = crcs[2];
        }
    return in_hardware(crc, data, size);
}

void checksum_three(uint32_t crcs[3], const uint8_t *const data[3], const size_t sizes[3]) {
    size_t common = has_hardware ? MIN(sizes[0], MIN(sizes[1], sizes[2])) / 8 * 8 : 0;
    if (common) { three_in_hardware(crcs, data, common); }
    for (int k = 0; k < 3; k++) crcs[k] = checksum(crcs[k], data[k] + common, sizes[k] - common);
}

/* For the tests, as no machine runs both otherwise. */
static PyObject *checksums_both_ways(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *data;
    Py_ssize_t size;
    unsigned int crc;
    if (!PyArg_ParseTuple(args, "y#I", &data, &size, &crc)) return NULL;
    const uint8_t *bytes = (const uint8_t *)data;
    return Py_BuildValue("II", checksum(crc, bytes, size), in_software(crc, bytes, size));
}

/* (data, previous=0, may_release_gil=True), as in the crc32c package. */
static PyObject *crc32c(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 1 || count > 3) return PyErr_Format(PyExc_TypeError, "crc32c takes 1 to 3 arguments");
    uint32_t crc = count > 1 ? (uint32_t)PyLong_AsUnsignedLongMask(args[1]) : 0;
    long may_release_gil = count > 2 ? PyLong_AsLong(args[2]) : 1;
    Py_buffer data;
    if (PyErr_Occurred() || PyObject_GetBuffer(args[0], &data, PyBUF_SIMPLE)) return NULL;
    PyThreadState *thread = may_release_gil ? release_for(data.len) : NULL;
    crc = checksum(crc, data.buf, data.len);
    regain(thread);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

static PyMethodDef methods[] = {{"checksums_both_ways", checksums_both_ways, METH_VARARGS, NULL}, {0}};
static PyMethodDef methods_in_hardware[] = {{"crc32c", (PyCFunction)(void (*)(void))crc32c, METH_FASTCALL, NULL}, {0}};

static void fill_past_stripe(uint32_t past[256], int place, size_t stripe) {
    static uint8_t zeros[LONG_STRIPE];
    for (uint32_t byte = 1; byte < 256; byte++) {
        uint32_t rest = byte & (byte - 1); /* A CRC is linear, so only single bits need computing. */
        past[byte] = rest ? past[rest] ^ past[byte ^ rest] : ~in_hardware(~(byte << 8 * place), zeros, stripe);
    }
}

int add_checksum(PyObject *module) {
    has_hardware = HAS_HARDWARE;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            table[bit / 8][byte] = crc;
        }
    }
    if (has_hardware) {
        for (int n = 0; n < STRIPE_SIZES; n++)
            for (int k = 0; k < 4; k++) fill_past_stripe(past_stripe[n][k], k, stripes[n]);
        if (PyModule_AddFunctions(module, methods_in_hardware)) return -1;
    }
    return PyModule_AddFunctions(module, methods);
}
