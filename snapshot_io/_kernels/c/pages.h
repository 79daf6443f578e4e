/* The light encodings. Their twins are packing.py, patches.py, differences.py and phrases.py. See docs/format.md. */
#ifndef SNAPSHOT_IO_PAGES_H
#define SNAPSHOT_IO_PAGES_H

#include "kernels.h"

enum { RAW, ZSTD, PACKED, DELTAS, DECIMALS, EXPONENTS, DIFFERENCES, PHRASES, PATCHED };

#define MAX_PAGE_BYTES (1 << 20)
#define MAX_PACKED_PAGE_BYTES (16 << 10)
#define CODES 4096
#define SPELLINGS_BYTES (16 * CODES)

typedef struct {
    uint64_t codec, page_bytes, width, parameter;
    uint64_t usual_base, usual_bits; /* The range outside which an encoder may make a value an exception. */
    const void *table;               /* For phrases: the encoder's successors, or the decoder's spellings. */
} Encoding;

/* Whether this is a light encoding that can hold `size` bytes. The functions below count on it. */
bool is_sound(const Encoding *encoding, uint64_t size);
/* Finds the data of an array of `size` bytes, such as a table of phrases, which has to outlive its use. It needs the GIL. */
const void *table_in(PyObject *array, size_t size);
/* Fills `size` bytes of `out`, or returns false if the page is malformed. */
bool decode_page(const Encoding *encoding, const uint8_t *page, size_t stored, uint8_t *out, size_t size);

#endif
