/* Reading rows of a columnar snapshot straight into their result.
 *
 * gather.c plans a read and makes its result, blocks.c parses the headers of blocks, and fetch.c reads, checks and
 * decodes their pages. Their twin is _formats/columnar/block_decoding.py. A function that returns false has met
 * something unusual, such as damage, and Python then reads those rows itself and says what is wrong.
 *
 * A shard that has a path is read in place. For the others, each step first runs with `is_planning` set, which only
 * lists the bytes that it needs. Python fetches those of all blocks at once, and the step then runs on its buffers.
 */
#ifndef SNAPSHOT_IO_GATHER_H
#define SNAPSHOT_IO_GATHER_H

#include "pages.h"

#define MAX_AXES 31
/* Python reads any larger tensor. That keeps offsets within 32 bits, and products of sizes within 64. */
#define MAX_TENSOR_BYTES (1 << 30)
/* What is fetched whole, as shard_files.py has it. */
#define SMALL_STREAM_BYTES (4 << 10)
#define SMALL_BLOCK_BYTES (64 << 10)

enum { NUMBERS, BYTES, TEXT };
enum { STORAGE, CHECKSUM, CODEC, STAGES };
enum { HEADERS, TABLES, PAGES, STEPS };
enum { ONCE, KEPT, DICTIONARY };

typedef struct {
    uint8_t *data;
    size_t size, capacity;
} Buffer;

typedef struct {
    PyArray_Descr *dtype; /* In memory. */
    size_t width;
    int kind, rank;       /* A rank or a dimension that varies is -1. */
    npy_intp dims[MAX_AXES];
    bool is_fixed;
} Spec;

/* A block's entry in its shard's directory. */
typedef struct {
    uint64_t first_row, rows, record_offset, record_bytes, header_offset, header_bytes, header_crc;
} Entry;

/* A shard. Python's description of it keeps all of this alive. */
typedef struct {
    size_t shard;
    const char *path; /* Empty if its bytes have to be fetched. */
    const Entry *entries;
    size_t num_entries;
    PyObject *inflate, *find_spellings;
} Source;

typedef struct {
    Encoding encoding;
    uint64_t offset, size, dictionary;
    const uint32_t *bounds;   /* Of the stored pages, unless they are raw. */
    const uint8_t *checksums; /* In the block's header. */
} Stream;

typedef struct {
    uint64_t count, width, num_streams;
    bool in_planes;
    Stream *streams;
} Tensor;

typedef struct {
    Tensor values;
    size_t rank, items_per_row;
    const int64_t *shapes;          /* One for each row if there are `item_offsets`, and otherwise one for all. */
    const uint32_t *item_offsets;   /* Where each row's numbers or strings start. */
    const uint32_t *string_offsets; /* Where each string's bytes start. */
} Column;

/* It never changes once it is loaded, so threads can share it. `users` is counted under the GIL. */
typedef struct {
    uint64_t key, users, weight;
    void *allocations;
    Column columns[];
} Block;

/* The values [start, stop) of a tensor, of which there is at least one, and where they go. */
typedef struct {
    uint64_t start, stop;
    uint8_t *to;
} Want;

/* A schema whose blocks need no conversion, and its numbers for the wanted columns. These are only ever added. */
typedef struct Known {
    struct Known *next;
    size_t position, text_bytes, num_stored;
    const char *text;
    size_t columns[];
} Known;

/* Some bytes of a shard, as shard_files.py has it. A dictionary's `offset` is its id. */
typedef struct {
    uint64_t shard, offset, size, kind;
} Need;

/* The needs of one step, and once they are fetched and sorted, a buffer for each. */
typedef struct {
    Buffer needs;
    Py_buffer *views;
    size_t count;
} Fetched;

/* What one call works with. */
typedef struct {
    PyThreadState *thread; /* Set while the GIL is released. */
    bool has_raised, measures, is_planning, wants_whole_block;
    Fetched fetched[STEPS], *step;
    size_t planned_bytes, kept_bytes;
    const Source *source, *opened;
    int descriptor;
    Buffer stored, page;
    /* The zstd pages that wait to be decompressed together, and what to copy from them. */
    Buffer frames, segments, sizes, copies;
    unsigned long long dictionary, waiting_bytes;
    PyObject *inflate;
    /* The table of the phrases that were last decoded, and the id of their dictionary. */
    PyObject *spellings;
    unsigned long long phrases;
    double seconds[STAGES];
    size_t bytes[STAGES];
} Job;

static inline void release_gil(Job *job) { job->thread = PyEval_SaveThread(); }
static inline void take_gil(Job *job) { PyEval_RestoreThread(job->thread); }

static inline void forget_waiting(Job *job) {
    job->frames.size = job->segments.size = job->sizes.size = job->copies.size = job->waiting_bytes = 0;
}

static inline size_t item_of(const Column *column, size_t row) {
    return column->item_offsets ? column->item_offsets[row] : row * column->items_per_row;
}

/* These run without the GIL. */
void *extend(Buffer *buffer, size_t size);
bool need(Job *job, uint64_t offset, uint64_t size, int kind);
bool need_whole(Job *job, const Tensor *tensor, bool is_table);
void start_planning(Job *job, int step);
bool fetch_needs(Job *job, PyObject *fetcher);
bool read_checked(Job *job, uint64_t offset, size_t size, uint8_t *to, uint32_t crc);
bool fetch(Job *job, const Tensor *tensor, const Want *wants, size_t count); /* The wants ascend by their starts. */
bool finish_fetching(Job *job);

typedef const Known *FindSchema(void *context, Job *job, const char *text, size_t size);
Block *load_block(Job *job, const Entry *entry, const Spec *specs, size_t count, FindSchema *find, void *context);
void free_block(Block *block);

void end_job(Job *job); /* This needs the GIL. */

#endif
