/* The light encodings. packing.py and differences.py are their twins, and docs/format.md has the layouts. */
#ifndef SNAPSHOT_IO_PAGES_H
#define SNAPSHOT_IO_PAGES_H

#include "kernels.h"

enum { RAW, ZSTD, PACKED, DELTAS, DECIMALS, EXPONENTS, DIFFERENCES };

#define MAX_PAGE_BYTES (1 << 20)
#define MAX_PACKED_PAGE_BYTES (16 << 10)

typedef struct {
    uint64_t codec, page_bytes, width, parameter;
    uint64_t usual_base, usual_bits; /* The range outside which an encoder may make a value an exception. */
} Encoding;

/* Whether this is a light encoding that can hold `size` bytes. The functions below count on it. */
bool is_sound(const Encoding *encoding, uint64_t size);
/* Fills `size` bytes of `out`, or returns false if the page is malformed. */
bool decode_page(const Encoding *encoding, const uint8_t *page, size_t stored, uint8_t *out, size_t size);

#endif
