/* Reading protobuf's wire format. */
#include "kernels.h"

typedef struct {
    const uint8_t *at, *end;
} Span;

/* Read a varint of at most five bytes, after the byte `tag` unless that is 0. The result is -1 if that isn't there. */
static inline int64_t take(Span *span, uint8_t tag) {
    if (tag && (span->at == span->end || *span->at++ != tag)) return -1;
    int64_t value = 0;
    for (int shift = 0; shift < 35 && span->at < span->end; shift += 7) {
        value |= (int64_t)(*span->at & 127) << shift;
        if (*span->at++ < 128) return value;
    }
    return -1;
}
