/* The light encodings: what their widths share, and their Python interface. */
#include "pages.h"

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define ANYWHERE __attribute__((aligned(1), may_alias))
#else
#define INLINE static inline
#define ANYWHERE
#endif

/* The loader picks the AVX2 copy where the processor has it. Elsewhere the loops use SSE2 or NEON. */
#if defined(__x86_64__) && defined(__GLIBC__) && (__clang_major__ >= 15 || (!defined(__clang__) && __GNUC__ >= 8))
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

/* Numbers that may start at any byte. */
typedef uint8_t Unsigned8;
typedef uint16_t ANYWHERE Unsigned16;
typedef uint32_t ANYWHERE Unsigned32;
typedef uint64_t ANYWHERE Unsigned64;

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define EACH_BYTE 0x0101010101010101u
#define PADDING 64 /* The bits of a page are packed in whole words, which reach this far past its values. */
#define TILE 2048  /* The differences that are worked on at a time. */
#define STRETCH 256
#define ROW (CODES + 160) /* Of the successors, as in phrases.py. */
#define GROUP 32 /* The values that a patched page keeps or drops together. */

static const uint8_t zeros[MAX_PACKED_PAGE_BYTES];

INLINE size_t bit_length(uint64_t value) {
#ifdef __GNUC__
    return 64 - __builtin_clzll(value | 1) - !value;
#else
    size_t bits = 0;
    for (; value; value >>= 1) bits++;
    return bits;
#endif
}

/* A patch of `bytes` bytes adds (patch - bias) << shift to its value. */
typedef struct {
    uint64_t shift, bytes, bias;
} Patching;

INLINE Patching patching_of(const Encoding *encoding) {
    return (Patching){encoding->parameter & 255, encoding->parameter >> 8 & 255, encoding->parameter >> 16};
}

INLINE double power_of_ten(uint64_t digits) {
    double power = 1;
    while (digits--) power *= 10;
    return power;
}

INLINE uint8_t *put(uint8_t *at, const void *data, size_t size) { return (uint8_t *)memcpy(at, data, size) + size; }

INLINE size_t part_words(size_t n, size_t bits) { return (n * bits + 63) / 64; }

INLINE size_t bitmap_bytes(size_t n) { return 8 * part_words(n, 1); }

/* For each byte of a bitmap: its ones, and the orders of 16 bytes that bring their u16s to the front and back again. */
static uint8_t ones_in[256], compactions[256][16], expansions[256][16];

static void fill_tables(void) {
    memset(expansions, 16, sizeof expansions);
    for (size_t marks = 0; marks < 256; marks++) {
        uint8_t to = 0;
        for (uint8_t from = 0; from < 16; from++)
            if (marks >> from / 2 & 1) expansions[marks][from] = to, compactions[marks][to++] = from;
        ones_in[marks] = to / 2;
    }
}

/* Copies 16 bytes in some order, in which 16 stands for a zero. No compiler makes one instruction of the plain loop. */
INLINE void shuffle(uint16_t *to, const uint16_t *from, const uint8_t *order) {
#if defined(__GNUC__) && !defined(__clang__)
    typedef int8_t ANYWHERE Vector __attribute__((vector_size(16)));
    Vector places = *(const Vector *)order;
    *(Vector *)to = __builtin_shuffle(*(const Vector *)from, places) & (places < 16);
#else
    uint16_t own[9] = {0};
    memcpy(own, from, 16);
    for (size_t k = 0; k < 8; k++) to[k] = own[order[2 * k] / 2];
#endif
}

/* Keeps the values whose flag is 1, and counts them. Both arrays have PADDING, and `bitmap` gets the flags. */
INLINE size_t compact(uint16_t *values, uint8_t *flags, size_t n, uint8_t *restrict bitmap) {
    size_t count = 0;
    memset(flags + n, 0, PADDING);
    /* The product has the low bits of the eight bytes in its top byte. */
    for (size_t k = 0; k < bitmap_bytes(n); k++) bitmap[k] = ((const Unsigned64 *)flags)[k] * 0x0102040810204080u >> 56;
    for (size_t k = 0; 8 * k < n; count += ones_in[bitmap[k++]])
        shuffle(values + count, values + 8 * k, compactions[bitmap[k]]);
    return count;
}

/* Puts values at the ones of a bitmap of n bits, with zeros between them. Both arrays have PADDING. */
INLINE void expand(const uint16_t *values, const uint8_t *bitmap, size_t n, uint16_t *restrict out) {
    for (size_t k = 0; 8 * k < n; values += ones_in[bitmap[k++]]) shuffle(out + 8 * k, values, expansions[bitmap[k]]);
}

/* Steps over a bitmap of n bits, and counts its ones. NULL if it is cut short or has a one after those bits. */
INLINE const uint8_t *take_bitmap(const uint8_t **at, const uint8_t *end, size_t n, size_t *ones) {
    const uint8_t *bitmap = *at;
    size_t size = bitmap_bytes(n), count = 0;
    if ((size_t)(end - bitmap) < size || (n % 64 && ((const Unsigned64 *)bitmap)[n / 64] >> n % 64)) return NULL;
    for (size_t k = 0; k < size; k++) count += ones_in[bitmap[k]];
    *at += size, *ones = count;
    return bitmap;
}

INLINE size_t packed_bytes(size_t n, size_t bits) {
    return bits / 8 * n + 8 * (part_words(n, bits & 4) + part_words(n, bits & 2) + part_words(n, bits & 1));
}

/* The last few bits of the values go into parts of 4, 2 and 1 bits. Shifting a word shifts eight values. */
INLINE uint8_t *pack_top(uint8_t *restrict top, size_t n, size_t bits, uint8_t *restrict at) {
    memset(top + n, 0, PADDING);
    for (size_t part = 4, low = 0; part; low += bits & part, part /= 2) {
        size_t words = part_words(n, bits & part);
        uint64_t mask = EACH_BYTE * ((1u << part) - 1);
        const Unsigned64 *from = (const Unsigned64 *)top;
        Unsigned64 *to = memset(at, 0, 8 * words);
        for (size_t shift = 0; shift < 8; shift += part, from += words)
            for (size_t j = 0; j < words; j++) to[j] |= (from[j] >> low & mask) << shift;
        at += 8 * words;
    }
    return at;
}

INLINE void unpack_top(const uint8_t *restrict at, size_t n, size_t bits, uint8_t *restrict top) {
    memset(top, 0, n + PADDING);
    for (size_t part = 4, low = 0; part; low += bits & part, part /= 2) {
        size_t words = part_words(n, bits & part);
        uint64_t mask = EACH_BYTE * ((1u << part) - 1);
        const Unsigned64 *from = (const Unsigned64 *)at;
        Unsigned64 *to = (Unsigned64 *)top;
        for (size_t shift = 0; shift < 8; shift += part, to += words)
            for (size_t j = 0; j < words; j++) to[j] |= (from[j] >> shift & mask) << low;
        at += 8 * words;
    }
}

/* Swaps bit j of byte i with bit i of byte j, so that eight small bytes make a word that ends in zero bytes. */
INLINE void transpose_bits(Unsigned64 *words, size_t n) {
    for (size_t i = 0; i < n; i++) {
        uint64_t word = words[i], moved = (word ^ word >> 7) & 0x00AA00AA00AA00AAu;
        word ^= moved ^ moved << 7;
        moved = (word ^ word >> 14) & 0x0000CCCC0000CCCCu;
        word ^= moved ^ moved << 14;
        moved = (word ^ word >> 28) & 0x00000000F0F0F0F0u;
        words[i] = word ^ moved ^ moved << 28;
    }
}

/* Stores a word without the zero bytes at its end, and returns its length. */
INLINE size_t put_word(uint8_t **at, const uint8_t *word) {
    size_t length = (bit_length(*(const Unsigned64 *)word) + 7) / 8;
    memcpy(*at, word, 8);
    *at += length;
    return length;
}

INLINE uint64_t take_word(const uint8_t **at, const uint8_t *end, size_t length) {
    static const uint64_t masks[9] = {
        0, 0xFF, 0xFFFF, 0xFFFFFF, 0xFFFFFFFF, 0xFFFFFFFFFF, 0xFFFFFFFFFFFF, 0xFFFFFFFFFFFFFF, 0xFFFFFFFFFFFFFFFF};
    uint64_t word = 0;
    if (end - *at >= 8) word = *(const Unsigned64 *)*at & masks[length];
    else for (size_t k = 0; k < length; k++) word |= (uint64_t)(*at)[k] << 8 * k;
    *at += length;
    return word;
}

INLINE bool lengths_add_up(const uint8_t *pairs, size_t n, size_t expected) {
    uint32_t total = 0;
    uint8_t longest = 0;
    for (size_t i = 0; i < n; i++) {
        uint8_t first = pairs[i] & 15, second = pairs[i] >> 4, longer = MAX(first, second);
        total += (uint8_t)(first + second);
        longest = MAX(longest, longer);
    }
    return longest <= 8 && total == expected;
}

#define BITS 8
#include "pages_of_width.h"
#define BITS 16
#include "pages_of_width.h"
#define BITS 32
#define FLOAT float
#define MANTISSA 23
#include "pages_of_width.h"
#define BITS 64
#define FLOAT double
#define MANTISSA 52
#include "pages_of_width.h"

/* Each look-up waits for the one before, so a page is cut into stretches, whose look-ups take turns. */
VECTORISED static size_t encode_phrases(const Encoding *encoding, const uint8_t *text, size_t n, uint8_t *out) {
    const uint16_t *successors = encoding->table;
    uint16_t codes[MAX_PACKED_PAGE_BYTES + PADDING];
    size_t done = 0;
    for (; done + 8 * STRETCH <= n; done += 8 * STRETCH) { /* Eight fit in registers. */
        size_t last[8];
        for (size_t k = 0; k < 8; k++) codes[done + k * STRETCH] = last[k] = text[done + k * STRETCH];
        for (size_t first = done + 1; first < done + STRETCH; first++)
            for (size_t k = 0, at = first; k < 8; k++, at += STRETCH)
                codes[at] = last[k] = successors[(size_t)text[at] * ROW + last[k] % CODES];
    }
    for (size_t at = done; at < n; at++)
        codes[at] = at % STRETCH ? successors[text[at] * ROW + codes[at - 1] % CODES] : text[at];
    /* A code is kept if a new phrase starts after it. */
    uint8_t is_kept[MAX_PACKED_PAGE_BYTES + PADDING], bitmap[MAX_PACKED_PAGE_BYTES / 8];
    codes[n] = 0;
    for (size_t at = 0; at < n; at++) is_kept[at] = codes[at + 1] < 256;
    size_t count = compact(codes, is_kept, n, bitmap);
    codes[count] = CODES - 1;
    for (size_t k = 0; k < count; k += 2) *(Unsigned32 *)(out + k / 2 * 3) = codes[k] | (uint32_t)codes[k + 1] << 12;
    return (count + 1) / 2 * 3;
}

static inline size_t code_at(const uint8_t *page, size_t k) {
    return (*(const Unsigned16 *)(page + k * 3 / 2) >> k % 2 * 4) % CODES;
}

/* Whole rows of the table are copied while there is room, and the next phrase overwrites what was too much. Eight are
   loaded before any is stored, since a load can have to wait until the places of all earlier stores are known. */
static bool decode_phrases(const uint8_t (*rows)[16], const uint8_t *page, size_t stored, uint8_t *out, size_t size) {
    size_t at = 0, filled = 0;
    for (; at + 12 <= stored && filled + 8 * 16 <= size; at += 12) {
        struct { uint8_t bytes[16]; } own[8];
        size_t lengths[8];
        for (int k = 0; k < 8; k++) {
            const uint8_t *row = rows[code_at(page + at, k)];
            memcpy(own + k, row, 16), lengths[k] = row[15] % 16;
        }
        for (int k = 0; k < 8; filled += lengths[k++]) memcpy(out + filled, own + k, 16);
    }
    uint8_t last[9 * 16]; /* Has the room that `out` lacks. */
    size_t rest = 0;
    for (size_t k = at / 3 * 2; k < stored / 3 * 2; rest += rows[code_at(page, k++)][15] % 16) {
        if (rest > 8 * 16) return false;
        memcpy(last + rest, rows[code_at(page, k)], 16);
    }
    return filled + rest == size && stored % 3 == 0 && memcpy(out + filled, last, rest);
}

const void *table_in(PyObject *array, size_t size) {
    bool ok = array && PyArray_Check(array) && PyArray_ISCARRAY_RO((PyArrayObject *)array);
    return ok && (size_t)PyArray_NBYTES((PyArrayObject *)array) == size ? PyArray_DATA((PyArrayObject *)array) : NULL;
}

#define BY_WIDTH(name, w) ((w) == 1 ? name##_8 : (w) == 2 ? name##_16 : (w) == 4 ? name##_32 : name##_64)

bool is_sound(const Encoding *encoding, uint64_t size) {
    uint64_t codec = encoding->codec, width = encoding->width, page_bytes = encoding->page_bytes;
    if (codec < PACKED || codec > PATCHED || (width != 1 && width != 2 && width != 4 && width != 8)) return false;
    if (!page_bytes || page_bytes % width || size % width || (codec == PHRASES && width != 1)) return false;
    if (codec == DIFFERENCES)
        return page_bytes <= MAX_PAGE_BYTES && encoding->parameter >= 1 && encoding->parameter <= page_bytes / width;
    if (codec == DECIMALS && (width < 4 || encoding->parameter > (width == 4 ? 10 : 22))) return false;
    if (codec == PATCHED) {
        Patching how = patching_of(encoding);
        if (how.bytes < 1 || how.bytes > 2 || how.shift + 8 * how.bytes > 8 * width || how.bias >> 8 * how.bytes)
            return false;
    }
    return page_bytes <= MAX_PACKED_PAGE_BYTES;
}

bool decode_page(const Encoding *encoding, const uint8_t *page, size_t stored, uint8_t *out, size_t size) {
    size_t width = encoding->width;
    if (encoding->codec == PHRASES) return decode_phrases(encoding->table, page, stored, out, size);
    if (encoding->codec == DIFFERENCES) return BY_WIDTH(sum, width)(encoding, page, stored, out, size / width);
    if (encoding->codec == PATCHED) return BY_WIDTH(unpatch, width)(encoding, page, stored, out, size / width);
    return BY_WIDTH(unpack, width)(encoding, page, stored, out, size / width);
}

static int to_encoding(PyObject *tuple, void *address) {
    unsigned long long f[6];
    if (!PyArg_ParseTuple(tuple, "KKKKKK", f, f + 1, f + 2, f + 3, f + 4, f + 5)) return 0;
    *(Encoding *)address = (Encoding){f[0], f[1], f[2], f[3], f[4], f[5], NULL};
    return 1;
}

static bool has_pages(const Encoding *encoding, size_t size, const Py_buffer *sizes) {
    return is_sound(encoding, size) && (encoding->codec != PHRASES || encoding->table) &&
           (size_t)sizes->len == ROUND_UP(size, encoding->page_bytes) / encoding->page_bytes * 4;
}

static void release(Py_buffer buffers[3]) {
    for (int k = 0; k < 3; k++) PyBuffer_Release(buffers + k);
}

/* (encoding, data, stored, sizes, table, checksums, crc): fills `stored`, `sizes` and any running `checksums`, which
   start from `crc`, and says whether there was room. */
static PyObject *encode_pages(PyObject *Py_UNUSED(module), PyObject *args) {
    Encoding encoding;
    Py_buffer buffers[3], *data = buffers, *stored = buffers + 1, *sizes = buffers + 2;
    PyObject *table = NULL, *array = NULL;
    unsigned int crc = 0;
    if (!PyArg_ParseTuple(args, "O&y*w*w*|OOI", to_encoding, &encoding, data, stored, sizes, &table, &array, &crc))
        return NULL;
    Unsigned32 *checksums = (Unsigned32 *)table_in(array, sizes->len);
    encoding.table = table_in(table, 2 * 256 * ROW);
    bool ok = has_pages(&encoding, data->len, sizes);
    ok &= checksums ? PyArray_ISWRITEABLE((PyArrayObject *)array) : !array || array == Py_None;
    size_t size = data->len, width = encoding.width, filled = 0;
    PyThreadState *thread = release_for(size);
    for (size_t start = 0, page = 0; ok && start < size; start += encoding.page_bytes, page++) {
        size_t own = MIN(encoding.page_bytes, size - start);
        if (!(ok = stored->len - filled >= 3 * own + 256)) break;
        uint8_t *to = (uint8_t *)stored->buf + filled;
        size_t length = ((Unsigned32 *)sizes->buf)[page] = (uint32_t)(
            encoding.codec == PHRASES ? encode_phrases :
            encoding.codec == PATCHED ? BY_WIDTH(patch, width) :
            encoding.codec == DIFFERENCES ? BY_WIDTH(differ, width) : BY_WIDTH(pack, width)
        )(&encoding, (const uint8_t *)data->buf + start, own / width, to);
        if (checksums) checksums[page] = crc = checksum(crc, to, length);
        filled += length;
    }
    regain(thread);
    release(buffers);
    return PyBool_FromLong(ok);
}

/* (encoding, stored, sizes, data, table): fills `data`, and says whether the pages were well formed. */
static PyObject *decode_pages(PyObject *Py_UNUSED(module), PyObject *args) {
    Encoding encoding;
    Py_buffer buffers[3], *stored = buffers, *sizes = buffers + 1, *data = buffers + 2;
    PyObject *table = NULL;
    if (!PyArg_ParseTuple(args, "O&y*y*w*|O", to_encoding, &encoding, stored, sizes, data, &table)) return NULL;
    encoding.table = table_in(table, SPELLINGS_BYTES);
    bool ok = has_pages(&encoding, data->len, sizes);
    size_t size = data->len, taken = 0;
    PyThreadState *thread = release_for(size);
    for (size_t start = 0, page = 0; ok && start < size; start += encoding.page_bytes, page++) {
        size_t own = ((const Unsigned32 *)sizes->buf)[page], plain = MIN(encoding.page_bytes, size - start);
        ok = own <= stored->len - taken &&
             decode_page(&encoding, (const uint8_t *)stored->buf + taken, own, (uint8_t *)data->buf + start, plain);
        taken += own;
    }
    regain(thread);
    release(buffers);
    return PyBool_FromLong(ok);
}

/* (sample, needed, successors, added): enters phrases in the table, lists their places there, and counts them. */
static PyObject *add_phrases(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned char needed;
    Py_buffer buffers[3], *sample = buffers, *table = buffers + 1, *added = buffers + 2;
    if (!PyArg_ParseTuple(args, "y*bw*w*", sample, &needed, table, added)) return NULL;
    bool fits = table->len == 2 * 256 * ROW && added->len == 4 * (CODES - 1 - 256);
    uint8_t *times = fits ? calloc(256, ROW) : NULL, lengths[CODES];
    const uint8_t *text = sample->buf;
    Unsigned16 *successors = table->buf;
    size_t next = 256, size = times ? sample->len : 0;
    memset(lengths, 1, CODES);
    PyThreadState *thread = release_for(size);
    for (size_t at = 1, code = size ? text[0] : 0; at < size && next < CODES - 1; at++) {
        size_t parent = code, place = text[at] * ROW + parent;
        code = successors[place] % CODES;
        if (code >= 256 || lengths[parent] == 15 || ++times[place] < needed) continue;
        ((Unsigned32 *)added->buf)[next - 256] = (uint32_t)place;
        lengths[next] = lengths[parent] + 1;
        successors[place] = (uint16_t)next++;
    }
    regain(thread);
    release(buffers);
    if (!times) return fits ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "a table has the wrong size");
    free(times);
    return PyLong_FromSize_t(next - 256);
}

/* (crc, stored, sizes, checksums): fills the last with the checksum up to each page's end. */
static PyObject *running_checksums(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned int crc;
    Py_buffer buffers[3], *stored = buffers, *sizes = buffers + 1, *checksums = buffers + 2;
    if (!PyArg_ParseTuple(args, "Iy*y*w*", &crc, stored, sizes, checksums)) return NULL;
    bool ok = sizes->len == checksums->len;
    PyThreadState *thread = release_for(stored->len / 4);
    for (size_t page = 0, taken = 0; ok && page < (size_t)sizes->len / 4; page++) {
        size_t own = ((const Unsigned32 *)sizes->buf)[page];
        if (!(ok = own <= stored->len - taken)) break;
        ((Unsigned32 *)checksums->buf)[page] = crc = checksum(crc, (const uint8_t *)stored->buf + taken, own);
        taken += own;
    }
    regain(thread);
    release(buffers);
    return PyBool_FromLong(ok);
}

/* The product of two polynomials, modulo that of CRC32C. The top bit is the constant term. */
static uint32_t product_of(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1 ? 0x82F63B78 : 0)) product ^= a >> 31 ? b : 0;
    return product;
}

/* (first, second, size): the checksum of two runs of bytes end to end, from that of each and the size of the second. */
static PyObject *join_checksums(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned int first, second;
    unsigned long long size;
    if (!PyArg_ParseTuple(args, "IIK", &first, &second, &size)) return NULL;
    for (uint32_t power = 1u << 23; size; size /= 2, power = product_of(power, power)) /* It starts as x to the 8th. */
        if (size % 2) first = product_of(first, power);
    return PyLong_FromUnsignedLong(first ^ second);
}

static PyMethodDef methods[] = {
    {"encode_pages", encode_pages, METH_VARARGS, NULL},
    {"decode_pages", decode_pages, METH_VARARGS, NULL},
    {"join_checksums", join_checksums, METH_VARARGS, NULL},
    {"add_phrases", add_phrases, METH_VARARGS, NULL},
    {"running_checksums", running_checksums, METH_VARARGS, NULL},
    {0},
};

int add_pages(PyObject *module) {
    fill_tables();
    return PyModule_AddFunctions(module, methods);
}
