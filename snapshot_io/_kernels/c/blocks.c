/* The parser of block headers, which finds each row's values. All is checked, as checksums can be forged. */
#ifndef _WIN32
#include "gather.h"

#define MAX_HEADER_BYTES (64 << 20)
#define MAX_PLANES 16
/* The protobuf tags of snapshot.proto: a field's number, and whether it is a number, 8 bytes or a run of bytes. */
#define NUMBER(field) ((field) << 3)
#define FIXED64(field) ((field) << 3 | 1)
#define RUN(field) ((field) << 3 | 2)

enum { VALUES, LENGTHS, SHAPES, ROLES };

typedef struct {
    const uint8_t *at, *end;
} Bytes;

typedef struct {
    uint64_t tag, value;
    Bytes run;
} Field;

typedef struct {
    size_t rank;
    int64_t dims[MAX_AXES];
} Shape;

static void *allocate(Block *block, size_t size) {
    void **allocation = malloc(sizeof(void *) + size);
    if (!allocation) return NULL;
    *allocation = block->allocations;
    block->allocations = allocation;
    block->weight += size + 32;
    return allocation + 1;
}

void free_block(Block *block) {
    for (void **next = block->allocations, **allocation; (allocation = next); free(allocation)) next = *allocation;
    free(block);
}

static bool take_varint(Bytes *bytes, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 63 && bytes->at < bytes->end; shift += 7) {
        *value |= (uint64_t)(*bytes->at & 127) << shift;
        if (*bytes->at++ < 128) return true;
    }
    return false;
}

/* False at the end. A malformed field has the tag 0, which no caller knows. */
static bool take_field(Bytes *bytes, Field *field) {
    if (bytes->at == bytes->end) return false;
    bool ok = take_varint(bytes, &field->tag) && (field->tag & 7) <= 2;
    field->value = 8, field->run = (Bytes){0};
    if (ok && (field->tag & 7) != 1) ok = take_varint(bytes, &field->value);
    if (ok && field->tag & 7 && (ok = field->value <= (uint64_t)(bytes->end - bytes->at))) {
        field->run = (Bytes){bytes->at, bytes->at + field->value};
        bytes->at = field->run.end;
        if ((field->tag & 7) == 1) memcpy(&field->value, field->run.at, 8);
    }
    if (!ok) field->tag = 0, bytes->at = bytes->end;
    return true;
}

static bool parse_stream(Block *block, Bytes bytes, uint64_t size, uint64_t *offset, Stream *stream) {
    *stream = (Stream){.offset = *offset, .size = size};
    Encoding *encoding = &stream->encoding;
    Bytes sizes = {0}, checksums = {bytes.end, bytes.end};
    for (Field field; take_field(&bytes, &field);) {
        if (field.tag == NUMBER(1)) encoding->codec = field.value;
        else if (field.tag == NUMBER(2)) encoding->page_bytes = field.value;
        else if (field.tag == RUN(3) && !sizes.at) sizes = field.run;
        else if (field.tag == RUN(4)) checksums = field.run;
        else if (field.tag == NUMBER(5)) encoding->width = field.value;
        else if (field.tag == NUMBER(6)) encoding->parameter = field.value;
        else if (field.tag == FIXED64(7)) stream->dictionary = field.value;
        else return false;
    }
    if (!encoding->page_bytes || encoding->page_bytes > MAX_PAGE_BYTES) return false;
    if (encoding->codec > ZSTD && !is_sound(encoding, size)) return false;
    size_t pages = (size + encoding->page_bytes - 1) / encoding->page_bytes;
    if ((size_t)(checksums.end - checksums.at) != 4 * pages) return false;
    stream->checksums = checksums.at;
    if (encoding->codec == RAW) return *offset += size, true;
    uint32_t *bounds = allocate(block, 4 * (pages + 1));
    if (!(stream->bounds = bounds)) return false;
    bounds[0] = 0;
    for (uint64_t page = 0, stored; page < pages; page++) {
        if (!take_varint(&sizes, &stored) || stored > 3 * encoding->page_bytes + 256) return false;
        if (bounds[page] + stored > UINT32_MAX) return false;
        bounds[page + 1] = (uint32_t)(bounds[page] + stored);
    }
    *offset += bounds[pages];
    return sizes.at == sizes.end;
}

static bool parse_shape(Bytes bytes, Shape *shape) {
    for (Field field, size; take_field(&bytes, &field); shape->rank++) {
        if (field.tag != RUN(2) || shape->rank == MAX_AXES) return false;
        for (shape->dims[shape->rank] = 0; take_field(&field.run, &size); shape->dims[shape->rank] = size.value)
            if (size.tag != NUMBER(1)) return false;
    }
    return true;
}

/* The product of some dimensions, of which -1s may pad the end. Negative if they are impossible or too large. */
static int64_t product_of(const int64_t *dims, size_t rank) {
    int64_t product = 1;
    bool is_empty = false;
    for (size_t k = 0; k < rank; k++) {
        if (dims[k] < -1 || dims[k] > MAX_TENSOR_BYTES || (k && dims[k - 1] < 0 && dims[k] >= 0)) return -1;
        is_empty |= !dims[k];
        if ((product *= MAX(dims[k], 1)) > MAX_TENSOR_BYTES) return -1;
    }
    return is_empty ? 0 : product;
}

static bool parse_tensor(Block *block, Bytes bytes, const Entry *entry, size_t width, Tensor *tensor, Shape *shape) {
    Bytes streams[MAX_PLANES];
    uint64_t total = 0, offset = 0;
    *tensor = (Tensor){.width = width};
    shape->rank = 0;
    for (Field field; take_field(&bytes, &field);) {
        if (field.tag == NUMBER(3)) total = field.value;
        else if (field.tag == NUMBER(2003)) offset = field.value;
        else if (field.tag == NUMBER(2004)) tensor->in_planes = field.value;
        else if (field.tag == NUMBER(2001) || field.tag == NUMBER(2002)) continue;
        else if (field.tag == RUN(2005) && tensor->num_streams < MAX_PLANES) streams[tensor->num_streams++] = field.run;
        else if (field.tag != RUN(2) || !parse_shape(field.run, shape)) return false;
    }
    int64_t count = product_of(shape->dims, shape->rank);
    if (count < 0 || total != count * width || total > MAX_TENSOR_BYTES || offset > entry->record_bytes) return false;
    if (tensor->num_streams < (total > 0) || tensor->num_streams > (tensor->in_planes ? width : 1)) return false;
    if (!(tensor->streams = allocate(block, tensor->num_streams * sizeof(Stream)))) return false;
    tensor->count = count;
    offset += entry->record_offset;
    for (size_t k = 0; k < tensor->num_streams; k++)
        if (!parse_stream(block, streams[k], tensor->in_planes ? tensor->count : total, &offset, tensor->streams + k))
            return false;
    return offset - entry->record_offset <= entry->record_bytes;
}

static bool read_whole(Job *job, const Tensor *tensor, int64_t *to) {
    Want all = {0, tensor->count, (uint8_t *)to};
    return to && fetch(job, tensor, &all, tensor->count > 0) && finish_fetching(job);
}

/* Running totals of the products of `count` shapes, if they add up to `total`. */
static const uint32_t *offsets_of(Block *block, const int64_t *shapes, size_t count, size_t rank, uint64_t total) {
    uint32_t *offsets = allocate(block, 4 * (count + 1));
    if (!offsets) return NULL;
    offsets[0] = 0;
    for (size_t k = 0; k < count; k++) {
        int64_t size = product_of(shapes + k * rank, rank);
        if (size < 0 || (uint64_t)size > total - offsets[k]) return NULL;
        offsets[k + 1] = (uint32_t)(offsets[k] + size);
    }
    return offsets[count] == total ? offsets : NULL;
}

static bool fits(const Spec *spec, const int64_t *shapes, size_t count, size_t rank) {
    if (spec->rank < 0) return true;
    if (rank != (size_t)spec->rank) return false;
    for (size_t row = 0; row < count; row++, shapes += rank)
        for (size_t k = 0; k < rank; k++)
            if (shapes[k] < 0 || (spec->dims[k] >= 0 && shapes[k] != spec->dims[k])) return false;
    return true;
}

static bool load_column(Job *job, Block *block, const Bytes roles[], const Entry *entry, const Spec *spec,
                        Column *column) {
    Tensor items, table;
    Shape shape;
    if (!roles[VALUES].at || (spec->kind != NUMBERS) != (roles[LENGTHS].at != NULL)) return false;
    if (!parse_tensor(block, roles[VALUES], entry, spec->width, &column->values, &shape)) return false;
    if (job->is_planning) {
        bool ok = need_whole(job, &column->values, false);
        for (int role = LENGTHS; ok && role < ROLES; role++)
            if (roles[role].at)
                ok = parse_tensor(block, roles[role], entry, 8, &table, &shape) && need_whole(job, &table, true);
        return ok;
    }
    items = column->values;
    if (spec->kind != NUMBERS) {
        static const Spec any_length = {.rank = 1, .dims = {-1}};
        if (!parse_tensor(block, roles[LENGTHS], entry, 8, &items, &shape)) return false;
        int64_t *lengths = malloc(8 * items.count + 8);
        if (read_whole(job, &items, lengths) && fits(&any_length, lengths, items.count, 1))
            column->string_offsets = offsets_of(block, lengths, items.count, 1, column->values.count);
        free(lengths);
        if (!column->string_offsets) return false;
    }
    if (roles[SHAPES].at && (!parse_tensor(block, roles[SHAPES], entry, 8, &table, &shape) || shape.rank != 2))
        return false;
    if (!shape.rank || (uint64_t)shape.dims[0] != entry->rows) return false;
    size_t count = roles[SHAPES].at ? entry->rows : 1;
    if ((column->rank = roles[SHAPES].at ? (size_t)shape.dims[1] : shape.rank - 1) >= MAX_AXES) return false;
    int64_t *shapes = allocate(block, 8 * count * column->rank);
    if (!(column->shapes = shapes)) return false;
    if (roles[SHAPES].at) {
        if (!read_whole(job, &table, shapes)) return false;
        if (!(column->item_offsets = offsets_of(block, shapes, count, column->rank, items.count))) return false;
    } else {
        memcpy(shapes, shape.dims + 1, 8 * column->rank);
        column->items_per_row = items.count / entry->rows;
    }
    return fits(spec, shapes, count, column->rank);
}

/* `described` gets the TensorMetadata of each role of each of the first `count` columns. */
static bool find_tensors(Bytes header, size_t count, Bytes *described) {
    for (Field tensor, field; take_field(&header, &tensor);) {
        if (tensor.tag != RUN(1)) continue;
        uint64_t column = 0, role = 0;
        for (Bytes bytes = tensor.run; take_field(&bytes, &field);) {
            if (!field.tag) return false;
            if (field.tag == NUMBER(2001)) column = field.value;
            if (field.tag == NUMBER(2002)) role = field.value;
        }
        if (column > UINT32_MAX || role >= ROLES) return false;
        if (column < count) described[column * ROLES + role] = tensor.run;
    }
    return true;
}

static bool load_columns(Job *job, Block *block, const Entry *entry, const Spec *specs, size_t count, FindSchema *find,
                         void *context) {
    uint8_t *data = entry->header_bytes <= MAX_HEADER_BYTES ? allocate(block, entry->header_bytes) : NULL;
    if (!data || !read_checked(job, entry->header_offset, entry->header_bytes, data, (uint32_t)entry->header_crc))
        return false;
    Bytes header = {data, data + entry->header_bytes}, rest = header, schema = {data, data};
    for (Field field; take_field(&rest, &field);) {
        if (field.tag == RUN(2001)) schema = field.run;
        else if (field.tag != RUN(1)) return false;
    }
    const Known *known = find(context, job, (const char *)schema.at, schema.end - schema.at);
    Bytes *described = known ? calloc(known->num_stored * ROLES + 1, sizeof(Bytes)) : NULL;
    bool ok = described && find_tensors(header, known->num_stored, described);
    for (size_t k = 0; ok && k < count; k++)
        ok = load_column(job, block, described + known->columns[k] * ROLES, entry, specs + k, block->columns + k);
    free(described);
    return ok;
}

Block *load_block(Job *job, const Entry *entry, const Spec *specs, size_t count, FindSchema *find, void *context) {
    Block *block = calloc(1, sizeof(Block) + count * sizeof(Column));
    if (!block) return NULL;
    block->weight = sizeof(Block) + count * sizeof(Column);
    if (load_columns(job, block, entry, specs, count, find, context) && !job->is_planning) return block;
    forget_waiting(job); /* They would be copied into memory that is now gone. */
    free_block(block);
    return NULL;
}
#endif
