/* The light encodings for values of BITS bits. pages.c includes this once for each width. */
#define WIDTH (BITS / 8)
#define T JOIN(Unsigned, BITS)
#define SIGNED JOIN(JOIN(int, BITS), _t)
#define OWN(name) JOIN(name##_, BITS)

/* Plane k holds byte k of every value, and starts PLANE * k bytes into `planes`. */
#define PLANE (MAX_PACKED_PAGE_BYTES / WIDTH + PADDING)

INLINE void OWN(split)(const uint8_t *restrict values, size_t n, uint8_t *restrict planes) {
    for (size_t i = 0; i < n; i++)
        for (size_t k = 0; k < WIDTH; k++) planes[k * PLANE + i] = values[i * WIDTH + k];
}

INLINE void OWN(join)(const uint8_t *const planes[WIDTH], size_t n, uint8_t *restrict values) {
    const uint8_t *from[WIDTH];
    memcpy(from, planes, sizeof from);
    for (size_t i = 0; i < n; i++)
        for (size_t k = 0; k < WIDTH; k++) values[i * WIDTH + k] = from[k][i];
}

#ifdef FLOAT
INLINE T OWN(from_decimal)(T integer, FLOAT scale) {
    union { FLOAT number; T bits; } value = {.number = (FLOAT)(SIGNED)integer / scale};
    return value.bits;
}

/* Marks the values that are no decimals, and gives them another's integer so that they don't widen the range. */
INLINE void OWN(to_decimals)(const T *restrict in, size_t n, FLOAT scale, T *restrict lanes, uint8_t *restrict odd) {
    /* Adding this rounds to an integer, which is then in the sum's last bits. Any larger value fails the check. */
    const union { FLOAT number; T bits; } rounder = {(FLOAT)((T)3 << (MANTISSA - 1))};
    for (size_t i = 0; i < n; i++) {
        union { T bits; FLOAT number; } value = {in[i]};
        value.number = value.number * scale + rounder.number;
        lanes[i] = value.bits - rounder.bits;
        odd[i] = OWN(from_decimal)(lanes[i], scale) != in[i];
    }
    const uint8_t *first = memchr(odd, 0, n);
    T usual = first ? lanes[first - odd] : 0;
    for (size_t i = 0; i < n; i++) lanes[i] = odd[i] ? usual : lanes[i];
}
#endif

VECTORISED static size_t OWN(pack)(const Encoding *encoding, const uint8_t *data, size_t n, uint8_t *restrict page) {
    const T *in = (const T *)data;
    T own[MAX_PACKED_PAGE_BYTES / WIDTH], offsets[MAX_PACKED_PAGE_BYTES / WIDTH];
    const T *lanes = own;
    uint8_t odd[MAX_PACKED_PAGE_BYTES / WIDTH], planes[WIDTH * PLANE];
    memset(odd, 0, n);
    own[0] = 0;
    if (encoding->codec == DELTAS) {
        for (size_t i = 1; i < n; i++) own[i] = in[i] - in[i - 1];
        if (n > 1) own[0] = own[1];
    } else if (encoding->codec == EXPONENTS) {
        for (size_t i = 0; i < n; i++) own[i] = (T)(in[i] << 1 | in[i] >> (BITS - 1));
#ifdef FLOAT
    } else if (encoding->codec == DECIMALS) {
        OWN(to_decimals)(in, n, (FLOAT)power_of_ten(encoding->parameter), own, odd);
#endif
    } else {
        lanes = in;
    }
    /* Distances from one of the values have the same range whether those are signed or not. */
    SIGNED low = 0, high = 0;
    for (size_t i = 0; i < n; i++) {
        SIGNED distance = (SIGNED)(T)(lanes[i] - lanes[0]);
        low = MIN(low, distance);
        high = MAX(high, distance);
    }
    T base = (T)(lanes[0] + (T)low);
    size_t bits = bit_length((T)((T)high - (T)low));
    if (encoding->usual_bits < bits) {
        T usual_base = (T)encoding->usual_base, above = (T)(~(uint64_t)0 << encoding->usual_bits);
        uint16_t outside = 0;
        for (size_t i = 0; i < n; i++) outside += (((T)(lanes[i] - usual_base) & above) != 0) & !odd[i];
        if (packed_bytes(n, encoding->usual_bits) + outside * (2 + WIDTH) < packed_bytes(n, bits)) {
            base = usual_base, bits = encoding->usual_bits;
            for (size_t i = 0; i < (outside ? n : 0); i++) odd[i] |= ((T)(lanes[i] - base) & above) != 0;
        }
    }
    uint8_t *at = page + 3;
    at = put(at, &base, WIDTH);
    if (encoding->codec == DELTAS) at = put(at, data, WIDTH);
    if (bits <= 8) { /* The other planes would be thrown away. */
        for (size_t i = 0; i < (bits ? n : 0); i++) planes[i] = (uint8_t)(lanes[i] - base);
    } else {
        for (size_t i = 0; i < n; i++) offsets[i] = lanes[i] - base;
        OWN(split)((const uint8_t *)offsets, n, planes);
    }
    for (size_t k = 0; k < bits / 8; k++) at = put(at, planes + k * PLANE, n);
    if (bits % 8) at = pack_top(planes + bits / 8 * PLANE, n, bits % 8, at);
    Unsigned16 *positions = (Unsigned16 *)at;
    uint16_t count = 0;
    for (uint8_t *next = odd; (next = memchr(next, 1, odd + n - next)); next++) positions[count++] = next - odd;
    at += 2 * count;
    for (size_t e = 0; e < count; e++) at = put(at, (encoding->codec == DELTAS ? lanes : in) + positions[e], WIDTH);
    page[0] = (uint8_t)bits;
    put(page + 1, &count, 2);
    return at - page;
}

VECTORISED static bool OWN(unpack)(const Encoding *encoding, const uint8_t *page, size_t stored, uint8_t *data,
                                   size_t n) {
    size_t head = 3 + WIDTH * (encoding->codec == DELTAS ? 2 : 1);
    if (stored < head) return false;
    size_t bits = page[0], count = *(const Unsigned16 *)(page + 1);
    if (bits > BITS || stored != head + packed_bytes(n, bits) + count * (2 + WIDTH)) return false;
    uint8_t top[PLANE];
    const uint8_t *planes[WIDTH];
    for (size_t k = 0; k < WIDTH; k++) planes[k] = k < bits / 8 ? page + head + k * n : zeros;
    if (bits % 8) {
        unpack_top(page + head + bits / 8 * n, n, bits % 8, top);
        planes[bits / 8] = top;
    }
    T *restrict out = (T *)data, base = *(const T *)(page + 3);
    /* Small integers, which are the commonest, need only one pass. */
    bool is_small = WIDTH > 1 && bits <= 16 && encoding->codec != EXPONENTS && encoding->codec != DECIMALS;
    if (!is_small) OWN(join)(planes, n, data);
    if (encoding->codec == EXPONENTS) {
        for (size_t i = 0; i < n; i++) out[i] = (T)((T)(out[i] + base) >> 1 | (T)(out[i] + base) << (BITS - 1));
#ifdef FLOAT
    } else if (encoding->codec == DECIMALS) {
        FLOAT scale = (FLOAT)power_of_ten(encoding->parameter);
        for (size_t i = 0; i < n; i++) out[i] = OWN(from_decimal)(out[i] + base, scale);
#endif
    } else if (is_small) {
        const uint8_t *low = planes[0], *high = planes[1 % WIDTH];
        for (size_t i = 0; i < n; i++) out[i] = base + (uint16_t)(low[i] | high[i] << 8);
    } else {
        for (size_t i = 0; i < n; i++) out[i] += base;
    }
    const Unsigned16 *positions = (const Unsigned16 *)(page + stored - count * (2 + WIDTH));
    const T *exceptions = (const T *)(positions + count);
    for (size_t e = 0; e < count; e++) {
        if (positions[e] >= n || (e && positions[e] <= positions[e - 1])) return false;
        out[positions[e]] = exceptions[e];
    }
    if (encoding->codec == DELTAS) {
        T value = out[0] = *(const T *)(page + 3 + WIDTH);
        for (size_t i = 1; i < n; i++) out[i] = value += out[i];
    }
    return true;
}

/* Copies the values but for the groups that repeat the value before them, marks those, and counts what it copied. */
INLINE size_t OWN(drop_repeats)(const T *in, size_t n, uint8_t *repeats, T *restrict kept) {
    size_t count = 0, first = 0;
    memset(repeats, 0, bitmap_bytes(n / GROUP));
    for (; first + GROUP <= n; first += GROUP) {
        const T *group = in + first;
        if (first && group[-1] == group[GROUP - 1] && !memcmp(group - 1, group, GROUP * WIDTH))
            repeats[first / GROUP / 8] |= 1 << first / GROUP % 8;
        else
            memcpy(kept + count, group, GROUP * WIDTH), count += GROUP;
    }
    memcpy(kept + count, in + first, (n - first) * WIDTH);
    return count + n - first;
}

/* Spreads the first `count` values over all n, from the end. */
INLINE void OWN(restore_repeats)(T *values, size_t count, size_t n, const uint8_t *repeats) {
    for (size_t stop = n, first = n / GROUP * GROUP; count < stop; stop = first, first -= GROUP) {
        if (first + GROUP <= n && repeats[first / GROUP / 8] >> first / GROUP % 8 & 1) {
            T value = values[count - 1];
            for (size_t i = 0; i < GROUP; i++) values[first + i] = value;
        } else {
            count -= stop - first;
            memcpy(values + first, values + count, (stop - first) * WIDTH);
        }
    }
}

VECTORISED static size_t OWN(patch)(const Encoding *encoding, const uint8_t *data, size_t all, uint8_t *restrict page) {
    Patching how = patching_of(encoding);
    T floor = (T)(encoding->usual_base - (how.bias << how.shift)), bias = (T)how.bias;
    T largest = (T)((1u << 8 * how.bytes) - 1), values[MAX_PACKED_PAGE_BYTES / WIDTH];
    size_t n = OWN(drop_repeats)((const T *)data, all, page, values);
    uint16_t patches[PLANE];
    uint8_t moved[PLANE], *marks = page + bitmap_bytes(all / GROUP), *at = marks + bitmap_bytes(n);
    int shift = (int)how.shift;
    for (size_t i = 0; i < n; i++) {
        T patch = (T)(values[i] - floor) >> shift, steps = patch <= largest ? patch - bias : 0;
        values[i] -= (T)(steps << shift), patches[i] = (uint16_t)patch, moved[i] = steps != 0;
    }
    size_t count = compact(patches, moved, n, marks);
    if (how.bytes == 1) for (size_t i = 0; i < count; i++) at[i] = (uint8_t)patches[i];
    else memcpy(at, patches, 2 * count);
    at += count * how.bytes;
    return at - page + OWN(pack)(encoding, (const uint8_t *)values, n, at);
}

VECTORISED static bool OWN(unpatch)(const Encoding *encoding, const uint8_t *page, size_t stored, uint8_t *data,
                                    size_t all) {
    Patching how = patching_of(encoding);
    const uint8_t *at = page, *end = page + stored;
    size_t dropped, count;
    const uint8_t *repeats = take_bitmap(&at, end, all / GROUP, &dropped);
    if (!repeats || (dropped && repeats[0] & 1)) return false;
    size_t n = all - dropped * GROUP;
    const uint8_t *marks = take_bitmap(&at, end, n, &count);
    if (!marks || (size_t)(end - at) < count * how.bytes) return false;
    const uint8_t *packed = at + count * how.bytes;
    if (!OWN(unpack)(encoding, packed, end - packed, data, n)) return false;
    /* XOR makes the zeros between the patches stand for the bias, which adds nothing. */
    uint16_t patches[PLANE], spread[PLANE], bias = (uint16_t)how.bias;
    if (how.bytes == 1) for (size_t i = 0; i < count; i++) patches[i] = at[i] ^ bias;
    else for (size_t i = 0; i < count; i++) patches[i] = ((const Unsigned16 *)at)[i] ^ bias;
    expand(patches, marks, n, spread);
    T *out = (T *)data;
    int shift = (int)how.shift;
    for (size_t i = 0; i < n; i++) out[i] += (T)((T)((T)(uint16_t)(spread[i] ^ bias) - bias) << shift);
    OWN(restore_repeats)(out, n, all, repeats);
    return true;
}

VECTORISED static size_t OWN(differ)(const Encoding *encoding, const uint8_t *data, size_t n, uint8_t *restrict page) {
    const T *in = (const T *)data;
    size_t distance = encoding->parameter;
    uint8_t *lengths = page, *at = page + ROUND_UP(n, 16) / 16 * WIDTH;
    for (size_t start = 0; start < n; start += TILE) {
        size_t count = MIN(TILE, n - start), padded = ROUND_UP(count, 16);
        size_t unpredicted = MIN(count, distance - MIN(distance, start));
        T lanes[TILE];
        uint8_t planes[WIDTH * PLANE];
        memcpy(lanes, in + start, unpredicted * WIDTH);
        for (size_t i = unpredicted; i < count; i++) lanes[i] = in[start + i] - in[start + i - distance];
        for (size_t i = 0; i < count; i++) lanes[i] = (T)(lanes[i] + lanes[i]) ^ ((SIGNED)lanes[i] < 0 ? (T)-1 : 0);
        memset(lanes + count, 0, (padded - count) * WIDTH);
        OWN(split)((const uint8_t *)lanes, padded, planes);
        for (size_t k = 0; k < WIDTH; k++) transpose_bits((Unsigned64 *)(planes + k * PLANE), padded / 8);
        for (size_t word = 0; word < padded / 8 * WIDTH; word += 2) {
            size_t first = put_word(&at, planes + word % WIDTH * PLANE + word / WIDTH * 8);
            size_t second = put_word(&at, planes + (word + 1) % WIDTH * PLANE + (word + 1) / WIDTH * 8);
            *lengths++ = (uint8_t)(first | second << 4);
        }
    }
    return at - page;
}

INLINE void OWN(add_row)(T *restrict row, const T *restrict above, size_t n) {
    for (size_t i = 0; i < n; i++) row[i] += above[i];
}

VECTORISED static bool OWN(sum)(const Encoding *encoding, const uint8_t *page, size_t stored, uint8_t *data, size_t n) {
    size_t distance = encoding->parameter, head = ROUND_UP(n, 16) / 16 * WIDTH;
    if (stored < head || !lengths_add_up(page, head, stored - head)) return false;
    const uint8_t *lengths = page, *at = page + head, *end = page + stored;
    T *out = (T *)data;
    for (size_t start = 0; start < n; start += TILE) {
        size_t count = MIN(TILE, n - start), words = ROUND_UP(count, 16) / 8;
        Unsigned64 planes[WIDTH][TILE / 8];
        const uint8_t *from[WIDTH];
        for (size_t word = 0; word < words * WIDTH; word += 2, lengths++) {
            planes[word % WIDTH][word / WIDTH] = take_word(&at, end, *lengths & 15);
            planes[(word + 1) % WIDTH][(word + 1) / WIDTH] = take_word(&at, end, *lengths >> 4);
        }
        for (size_t k = 0; k < WIDTH; k++) {
            transpose_bits(planes[k], words);
            from[k] = (const uint8_t *)planes[k];
        }
        T *tile = out + start;
        OWN(join)(from, count, (uint8_t *)tile);
        for (size_t i = 0; i < count; i++) tile[i] = (T)(tile[i] >> 1) ^ (T)(0 - (tile[i] & 1));
    }
    if (distance < 16) {
        for (size_t first = 0; first < MIN(distance, n); first++) {
            T value = 0;
            for (size_t i = first; i < n; i += distance) out[i] = value += out[i];
        }
    } else {
        for (size_t i = distance; i < n; i += distance) OWN(add_row)(out + i, out + i - distance, MIN(distance, n - i));
    }
    return true;
}

#undef BITS
#undef FLOAT
#undef MANTISSA
