/* The Gatherer, which plans the read of some ranges of rows, makes the arrays for them, and has them filled. */
#ifdef _WIN32
#include "kernels.h"
int add_gather(PyObject *Py_UNUSED(module)) { return 0; } /* It needs pread. */
#else
#include "gather.h"

#define SLOTS (1 << 14)
#define CACHE_BYTES (32 << 20)
#define CACHE_BYTES_IN_A_SHUFFLE (2 << 20)
#define MAX_SCHEMAS 256
#define FETCHED_BYTES (32 << 20) /* As table.py has it. */
#define RECYCLED_BYTES (256 << 10)

typedef struct {
    PyObject_HEAD
    PyObject *arguments, *columns_in, *empty; /* The first keeps the others alive. */
    const int64_t *shard_starts;
    size_t num_shards, num_columns, cached_bytes, weighed_bytes, hand;
    Spec *specs;
    Known *known;
    Block **cache; /* By a hash of their keys. */
} Gatherer;

/* Rows [start, stop) go to the result's rows from `to` on. Those of a range count from the snapshot's start. */
typedef struct {
    int64_t start, stop, to, range;
} Rows;

/* The consecutive pieces that lie in one block. */
typedef struct {
    size_t source, first, last;
    uint64_t key;
    const Entry *entry;
    Block *block;
    bool is_new;
} Visit;

typedef struct {
    PyArrayObject *values, *shapes, *offsets, *text;
    int64_t *item_starts; /* In `offsets`, unless every row has `items_per_row`. */
    size_t items_per_row;
    uint8_t **strings; /* Where each string's bytes go, and in `text` where they end. */
} Result;

/* What a call returns: the columns of some rows, those with their strings uncut, only the shapes in the first column,
   the values of one row, or a range of items from each of some rows, end to end. */
enum { COLUMNS, UNCUT, SHAPES, ONE_ROW, ITEMS };

typedef struct {
    Job job;
    Gatherer *self;
    const Known *known;
    PyObject *described; /* Keeps the sources alive. */
    PyObject *fetcher;
    bool has_pathless;
    Buffer sources, pieces, visits, wants;
    size_t num_rows, num_visits;
    int wanted;
    const int64_t *items; /* For ITEMS, column by column: each row's start, and then each row's stop. */
} Read;

static PyArray_Descr *uint8, *int64;

#define VISITS(read) ((Visit *)(read)->visits.data)
#define EACH_VISIT(read) (Visit *visit = VISITS(read); visit < VISITS(read) + (read)->num_visits; visit++)
#define PIECES(read) ((const Rows *)(read)->pieces.data)
#define EACH_PIECE(read, at) (const Rows *piece = PIECES(read) + at->first; piece < PIECES(read) + at->last; piece++)

static int by_start(const void *a, const void *b) {
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first > second) - (first < second);
}

/* For items that begin with their start. */
static void sort(uint8_t *items, size_t count, size_t size) {
    size_t sorted = 1;
    while (sorted < count && by_start(items + (sorted - 1) * size, items + sorted * size) <= 0) sorted++;
    if (sorted < count) qsort(items, count, size, by_start);
}

/* The last of `count` ascending numbers, each `stride` apart, that is at most `value`. */
static size_t place_of(const int64_t *starts, size_t count, size_t stride, int64_t value) {
    size_t low = 0;
    for (size_t half; count > 1; count -= half) low += starts[(low + (half = count / 2)) * stride] <= value ? half : 0;
    return low;
}

static void let_go(Block *block) {
    if (block && !--block->users) free_block(block);
}

static Block **slot_of(Gatherer *self, uint64_t key) { return self->cache + (key + (key >> 32) * 331) % SLOTS; }

static void evict(Gatherer *self, Block **slot) {
    self->cached_bytes -= *slot ? (*slot)->weight : 0;
    let_go(*slot);
    *slot = NULL;
}

static void remember(Gatherer *self, Block *block) {
    evict(self, slot_of(self, block->key));
    while (self->cached_bytes && self->cached_bytes + block->weight > CACHE_BYTES)
        evict(self, self->cache + self->hand++ % SLOTS);
    *slot_of(self, block->key) = block;
    self->cached_bytes += block->weight;
    block->users++;
}

static const Known *find_schema(void *context, Job *job, const char *text, size_t size) {
    Read *read = context;
    Gatherer *self = read->self;
    for (const Known *known = read->known; known; known = known->next)
        if (known->text_bytes == size && !memcmp(known->text, text, size)) return known;
    take_gil(job);
    PyObject *columns = PyObject_CallFunction(self->columns_in, "y#", text, size);
    size_t count = self->num_columns, position = self->known ? self->known->position + 1 : 0;
    bool is_plain = columns && PyList_Check(columns) && (size_t)PyList_GET_SIZE(columns) == count;
    Known *known = is_plain && position < MAX_SCHEMAS ? malloc(sizeof(Known) + count * sizeof(size_t) + size) : NULL;
    if (known) {
        *known = (Known){self->known, position, size, 0, memcpy(known->columns + count, text, size)};
        for (size_t k = 0; k < count; k++) {
            known->columns[k] = (uint32_t)PyLong_AsSize_t(PyList_GET_ITEM(columns, k));
            known->num_stored = MAX(known->num_stored, known->columns[k] + 1);
        }
        read->known = self->known = known;
    }
    Py_XDECREF(columns);
    job->has_raised = PyErr_Occurred();
    release_gil(job);
    return known;
}

static const Source *add_source(Read *read, PyObject *describe, size_t shard) {
    PyObject *description = PyObject_CallFunction(describe, "n", shard), *path, *entries, *inflate, *find;
    bool ok = description && PyList_Append(read->described, description) == 0 &&
              PyArg_ParseTuple(description, "SSOO", &path, &entries, &inflate, &find);
    Py_XDECREF(description);
    Source *source = ok ? extend(&read->sources, sizeof(Source)) : NULL;
    if (!source) return NULL;
    size_t count = PyBytes_GET_SIZE(entries) / sizeof(Entry);
    *source = (Source){shard, PyBytes_AS_STRING(path), (const Entry *)PyBytes_AS_STRING(entries), count, inflate, find};
    read->has_pathless |= !*source->path;
    return count ? source : NULL;
}

/* Cuts ranges, which ascend by their starts, into the pieces that lie in one block each. */
static bool plan(Read *read, PyObject *describe, Rows *ranges, size_t count) {
    const int64_t *starts = read->self->shard_starts;
    const Source *source = NULL;
    Visit *visit = NULL;
    size_t shard = 0, num_pieces = 0;
    for (Rows *range = ranges; range < ranges + count; range++) {
        while (range->start < range->stop) {
            if (!source || range->start < starts[shard] || range->start >= starts[shard + 1]) {
                shard = place_of(starts, read->self->num_shards, 1, range->start);
                if (!(source = add_source(read, describe, shard))) return false;
                visit = NULL;
            }
            uint64_t row = range->start - starts[shard];
            if (!visit || row - visit->entry->first_row >= visit->entry->rows) {
                size_t number = place_of((const int64_t *)source->entries, source->num_entries, sizeof(Entry) / 8, row);
                const Entry *entry = source->entries + number;
                if (row - entry->first_row >= entry->rows) return false;
                if (!(visit = extend(&read->visits, sizeof(Visit)))) return false;
                uint64_t key = (uint64_t)shard << 32 | number;
                Block *block = *slot_of(read->self, key);
                *visit = (Visit){source - (Source *)read->sources.data, num_pieces, num_pieces, key, entry, NULL, true};
                if (block && block->key == key) visit->block = block, visit->is_new = false, block->users++;
                read->num_visits++;
            }
            int64_t first = row - visit->entry->first_row;
            int64_t size = MIN(range->stop - range->start, (int64_t)visit->entry->rows - first);
            Rows *piece = extend(&read->pieces, sizeof(Rows));
            if (!piece) return false;
            *piece = (Rows){first, first + size, range->to, range->range};
            visit->last = ++num_pieces;
            range->start += size, range->to += size;
        }
    }
    return true;
}

/* Makes the visit's shard the job's, and says whether its bytes have to be fetched. */
static bool turn_to(Read *read, const Visit *visit) {
    read->job.source = (Source *)read->sources.data + visit->source;
    return !*read->job.source->path;
}

static Block *load(Read *read, const Visit *visit) {
    return load_block(&read->job, visit->entry, read->self->specs, read->self->num_columns, find_schema, read);
}

/* The headers of the new blocks, and then what those say is needed to find a row. What fails here fails to load. */
static void fetch_blocks(Read *read) {
    Job *job = &read->job;
    start_planning(job, HEADERS);
    for EACH_VISIT(read)
        if (!visit->block && turn_to(read, visit))
            need(job, visit->entry->header_offset, visit->entry->header_bytes, KEPT);
    fetch_needs(job, read->fetcher);
    start_planning(job, TABLES);
    for EACH_VISIT(read) {
        uint64_t rows = 0;
        for EACH_PIECE(read, visit) rows += piece->stop - piece->start;
        bool is_small = visit->entry->record_bytes <= SMALL_BLOCK_BYTES;
        bool wants_rows = read->wanted != SHAPES && read->wanted != ITEMS;
        job->wants_whole_block = wants_rows && (is_small ? 4 * rows : rows) >= visit->entry->rows;
        if (job->has_raised || !turn_to(read, visit)) continue;
        if (!visit->block) load(read, visit);
        /* Asked for now, a small block that is known shares a request with its neighbours. */
        else if (is_small && job->wants_whole_block)
            for (size_t k = 0; k < read->self->num_columns; k++) need_whole(job, &visit->block->columns[k].values, false);
    }
    fetch_needs(job, read->fetcher);
}

/* New blocks are remembered while the cache holds less than `room`. */
static bool load_blocks(Read *read, size_t room) {
    Gatherer *self = read->self;
    bool ok = true, are_loaded = true;
    for EACH_VISIT(read) are_loaded &= visit->block != NULL;
    if (are_loaded) return true;
    read->known = self->known;
    release_gil(&read->job);
    if (read->has_pathless) fetch_blocks(read);
    for EACH_VISIT(read) {
        if (visit->block || read->job.has_raised) continue;
        turn_to(read, visit);
        if ((visit->block = load(read, visit))) visit->block->key = visit->key, visit->block->users = 1;
        else ok = false;
    }
    take_gil(&read->job);
    for EACH_VISIT(read) {
        if (visit->block && visit->is_new && self->cached_bytes < room) remember(self, visit->block);
    }
    return ok && !read->job.has_raised;
}

static void *new_array(const Read *read, PyArray_Descr *dtype, size_t width, int rank, npy_intp *dims) {
    if (PyArray_OverflowMultiplyList(dims, rank) >= RECYCLED_BYTES / (npy_intp)width)
        return PyObject_CallFunction(read->self->empty, "NO", PyArray_IntTupleFromIntp(rank, dims), dtype);
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank, dims, NULL, NULL, 0, NULL);
}

static size_t first_item(const Result *result, size_t row) {
    return result->item_starts ? (size_t)result->item_starts[row] : row * result->items_per_row;
}

static int64_t item_bound(const Read *read, size_t number, const Rows *piece, bool is_stop) {
    return read->items[(2 * number + is_stop) * read->num_rows + piece->to];
}

/* Where the wanted items of a piece start in the column with this number, and where they stop. */
static size_t start_of(const Read *read, const Column *column, size_t number, const Rows *piece) {
    return item_of(column, piece->start) + (read->items ? (size_t)item_bound(read, number, piece, false) : 0);
}

static size_t stop_of(const Read *read, const Column *column, size_t number, const Rows *piece) {
    if (!read->items) return item_of(column, piece->stop);
    return item_of(column, piece->start) + (size_t)item_bound(read, number, piece, true);
}

/* For ITEMS, where each piece is one row. False if a range is not within its row. */
static bool place_items(Read *read, size_t number, Result *result) {
    npy_intp count = read->num_rows + 1;
    if (!(result->offsets = (PyArrayObject *)PyArray_SimpleNew(1, &count, NPY_INT64))) return false;
    int64_t *starts = result->item_starts = PyArray_DATA(result->offsets);
    for EACH_VISIT(read) {
        const Column *column = visit->block->columns + number;
        for EACH_PIECE(read, visit) {
            int64_t start = item_bound(read, number, piece, false), stop = item_bound(read, number, piece, true);
            int64_t size = item_of(column, piece->stop) - item_of(column, piece->start);
            if (start < 0 || start > stop || stop > size) return false;
            starts[piece->to + 1] = stop - start;
        }
    }
    starts[0] = 0;
    for (size_t row = 0; row < read->num_rows; row++) starts[row + 1] += starts[row];
    return true;
}

static bool make_shapes(Read *read, size_t number, Result *result) {
    npy_intp dims[] = {read->num_rows, 0}, count = read->num_rows + 1;
    for EACH_VISIT(read) dims[1] = MAX(dims[1], (npy_intp)visit->block->columns[number].rank);
    if (!(result->shapes = (PyArrayObject *)PyArray_SimpleNew(2, dims, NPY_INT64))) return false;
    if (!(result->offsets = (PyArrayObject *)PyArray_SimpleNew(1, &count, NPY_INT64))) return false;
    int64_t *shapes = PyArray_DATA(result->shapes), *starts = result->item_starts = PyArray_DATA(result->offsets);
    for EACH_VISIT(read) {
        const Column *column = visit->block->columns + number;
        for EACH_PIECE(read, visit) {
            for (int64_t row = piece->start, to = piece->to; row < piece->stop; row++, to++) {
                const int64_t *shape = column->shapes + (column->item_offsets ? row * column->rank : 0);
                for (npy_intp k = 0; k < dims[1]; k++)
                    shapes[to * dims[1] + k] = k < (npy_intp)column->rank ? shape[k] : -1;
                starts[to + 1] = item_of(column, row + 1) - item_of(column, row);
            }
        }
    }
    starts[0] = 0;
    for (size_t row = 0; row < read->num_rows; row++) starts[row + 1] += starts[row];
    return true;
}

/* Bytes objects are made empty, and filled in place. Strings that are `joined` go end to end into one array, and
   their places in `values` get their lengths instead. */
static bool make_strings(Read *read, size_t number, Result *result, bool joined) {
    size_t count = PyArray_SIZE(result->values);
    npy_intp total = 0;
    PyObject **objects = PyArray_DATA(result->values);
    int64_t *lengths = joined ? PyArray_DATA(result->values) : malloc((count + 1) * sizeof(int64_t));
    bool ok = lengths && (result->strings = malloc((count + 1) * sizeof(uint8_t *)));
    for EACH_VISIT(read) {
        const Column *column = visit->block->columns + number;
        for EACH_PIECE(read, visit) {
            size_t to = first_item(result, piece->to), stop = ok ? stop_of(read, column, number, piece) : 0;
            for (size_t item = start_of(read, column, number, piece); item < stop; item++)
                total += lengths[to++] = column->string_offsets[item + 1] - column->string_offsets[item];
        }
    }
    if (ok && joined && (ok = (result->text = new_array(read, uint8, 1, 1, &total))))
        result->strings[0] = PyArray_DATA(result->text);
    for (size_t k = 0; ok && k < count; k++) {
        if (joined) {
            result->strings[k + 1] = result->strings[k] + lengths[k];
        } else {
            Py_XSETREF(objects[k], PyBytes_FromStringAndSize(NULL, lengths[k]));
            if ((ok = objects[k])) result->strings[k] = (uint8_t *)PyBytes_AS_STRING(objects[k]);
        }
    }
    if (!joined) free(lengths);
    return ok;
}

static bool make_result(Read *read, size_t number, Result *result) {
    const Spec *spec = read->self->specs + number;
    npy_intp dims[MAX_AXES + 1] = {read->num_rows};
    int rank = 1;
    if (read->wanted == ONE_ROW) {
        const Column *column = VISITS(read)->block->columns + number;
        const int64_t *shape = column->shapes + (column->item_offsets ? PIECES(read)->start * column->rank : 0);
        for (rank = 0; rank < (int)column->rank && shape[rank] >= 0; rank++) dims[rank] = shape[rank];
    } else if (spec->is_fixed && !read->items) {
        memcpy(dims + 1, spec->dims, spec->rank * sizeof *dims);
        rank += spec->rank;
        result->items_per_row = PyArray_MultiplyList(dims + 1, spec->rank);
    } else {
        if (!(read->items ? place_items : make_shapes)(read, number, result)) return false;
        dims[0] = result->item_starts[read->num_rows];
    }
    bool joined = spec->kind == TEXT || (spec->kind == BYTES && read->wanted == UNCUT);
    if (!(result->values = new_array(read, joined ? int64 : spec->dtype, spec->width, rank, dims))) return false;
    return spec->kind == NUMBERS || make_strings(read, number, result, joined);
}

static bool want(Read *read, uint64_t start, uint64_t stop, uint8_t *to) {
    if (start == stop) return true;
    Want *added = extend(&read->wants, sizeof(Want));
    if (added) *added = (Want){start, stop, to};
    return added;
}

static bool fill(Read *read, const Visit *visit, size_t number, const Result *result) {
    const Column *column = visit->block->columns + number;
    const uint32_t *offsets = column->string_offsets;
    bool ok = true;
    read->wants.size = 0;
    for EACH_PIECE(read, visit) {
        size_t item = start_of(read, column, number, piece), stop = stop_of(read, column, number, piece);
        size_t to = first_item(result, piece->to);
        if (!offsets) ok &= want(read, item, stop, (uint8_t *)PyArray_DATA(result->values) + to * column->values.width);
        else if (result->text) ok &= want(read, offsets[item], offsets[stop], result->strings[to]);
        else for (; item < stop; item++) ok &= want(read, offsets[item], offsets[item + 1], result->strings[to++]);
    }
    size_t count = read->wants.size / sizeof(Want);
    sort(read->wants.data, count, sizeof(Want));
    return ok && fetch(&read->job, &column->values, (Want *)read->wants.data, count);
}

/* Fetches the pages of the visits from `first` on, as far as that fits in memory, and returns where it stopped. */
static Visit *fetch_pages(Read *read, Visit *first, Visit *end, const Result *results) {
    bool ok = true;
    start_planning(&read->job, PAGES);
    for (; first < end && read->job.planned_bytes < FETCHED_BYTES; first++)
        for (size_t number = 0; number < read->self->num_columns && turn_to(read, first); number++)
            ok &= fill(read, first, number, results + number);
    return fetch_needs(&read->job, read->fetcher) && ok ? first : NULL;
}

static bool fill_all(Read *read, const Result *results) {
    Visit *end = VISITS(read) + read->num_visits, *fetched = read->has_pathless ? VISITS(read) : end;
    bool ok = true;
    release_gil(&read->job);
    /* One shard at a time, and in it one column at a time, as zstd takes many pages only of one dictionary. */
    for (Visit *first = VISITS(read), *last = first; ok && first < end; first = last) {
        if (first == fetched) ok = (fetched = fetch_pages(read, first, end, results));
        while (ok && last < fetched && last->source == first->source) last++;
        turn_to(read, first);
        for (size_t number = 0; number < read->self->num_columns; number++)
            for (Visit *visit = first; ok && visit < last; visit++) ok = fill(read, visit, number, results + number);
    }
    ok = ok && finish_fetching(&read->job);
    take_gil(&read->job);
    return ok;
}

/* An array, or a tuple of values, shapes and offsets. Uncut strings are a list: their lengths so, and their bytes. */
static PyObject *finished(Result *result, int wanted) {
    if (result->text && wanted != UNCUT)
        Py_SETREF(result->values, (PyArrayObject *)cut_strings(result->text, NULL, result->values, true));
    if (!result->values) return NULL;
    PyObject *column = result->shapes ? PyTuple_Pack(3, result->values, result->shapes, result->offsets)
                                      : Py_NewRef(result->values);
    if (result->text && wanted == UNCUT) return Py_BuildValue("[NO]", column, result->text);
    return wanted == ONE_ROW ? PyArray_Return((PyArrayObject *)column) : column;
}

static PyObject *read_columns(Read *read) {
    size_t count = read->self->num_columns;
    Result *results = calloc(count + 1, sizeof(Result));
    bool ok = results;
    for (size_t k = 0; ok && k < count; k++) ok = make_result(read, k, results + k);
    PyObject *columns = ok && fill_all(read, results) ? PyList_New(count) : NULL;
    for (size_t k = 0; results && k < count; k++) {
        PyObject *column = columns ? finished(results + k, read->wanted) : NULL;
        if (column) PyList_SET_ITEM(columns, k, column);
        else Py_CLEAR(columns);
        Py_XDECREF(results[k].values);
        Py_XDECREF(results[k].shapes);
        Py_XDECREF(results[k].offsets);
        Py_XDECREF(results[k].text);
        free(results[k].strings);
    }
    free(results);
    return columns;
}

static PyObject *read_shapes(Read *read) {
    Result result = {0};
    bool ok = read->self->num_columns && make_shapes(read, 0, &result);
    PyObject *shapes = ok ? Py_BuildValue("[O]", result.shapes) : NULL;
    Py_XDECREF(result.shapes);
    Py_XDECREF(result.offsets);
    return shapes;
}

/* Which of the ranges Python has to read: those with a block that didn't load, or else all of them. */
static PyObject *handed_back(Read *read, npy_intp count, bool all) {
    if (PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_MemoryError) && !PyErr_ExceptionMatches(PyExc_ValueError)) return NULL;
        PyErr_Clear();
        all = true;
    }
    PyObject *marks = PyArray_SimpleNew(1, &count, NPY_BOOL);
    if (!marks) return NULL;
    uint8_t *is_odd = memset(PyArray_DATA((PyArrayObject *)marks), all, count);
    for EACH_VISIT(read)
        for EACH_PIECE(read, visit) is_odd[piece->range] |= !visit->block;
    return marks;
}

static PyObject *read_ranges(Gatherer *self, PyObject *describe, PyObject *fetcher, Rows *ranges, size_t count,
                             int wanted, const int64_t *items, bool in_a_pass, PyObject *report) {
    Read read = {.job.measures = report != Py_None, .self = self, .fetcher = fetcher, .wanted = wanted, .items = items};
    for (Rows *range = ranges; range < ranges + count; range++) {
        if (range->start < 0 || range->start >= range->stop || range->stop > self->shard_starts[self->num_shards])
            return PyErr_Format(PyExc_IndexError, "a range of rows is empty or reaches outside the snapshot");
        range->to = read.num_rows, range->range = range - ranges;
        read.num_rows += range->stop - range->start;
    }
    /* C allows no arithmetic on NULL, so the buffers that loops walk get memory even if they stay empty. */
    if (!extend(&read.visits, 0) || !extend(&read.pieces, 0) || !(read.described = PyList_New(0))) {
        free(read.visits.data), free(read.pieces.data);
        return PyErr_NoMemory();
    }
    sort((uint8_t *)ranges, count, sizeof(Rows));
    /* One long range is part of a scan, and several are a shuffle's window. Their memory must stay flat. */
    bool is_scattered = wanted != SHAPES && (!in_a_pass || read.num_rows == count);
    size_t room = is_scattered ? SIZE_MAX : count > 1 ? CACHE_BYTES_IN_A_SHUFFLE : 0;
    bool is_planned = count && plan(&read, describe, ranges, count);
    bool is_loaded = is_planned && load_blocks(&read, room);
    PyObject *result = NULL;
    if (is_loaded) result = wanted == SHAPES ? read_shapes(&read) : read_columns(&read);
    if (!result) result = handed_back(&read, count, is_loaded || !is_planned);
    for EACH_VISIT(&read) let_go(visit->block);
    end_job(&read.job);
    free(read.sources.data), free(read.pieces.data), free(read.visits.data), free(read.wants.data);
    Py_DECREF(read.described);
    for (int stage = 0; result && read.job.measures && stage < STAGES; stage++) {
        PyObject *done = PyObject_CallFunction(report, "idn", stage, read.job.seconds[stage], read.job.bytes[stage]);
        if (!done) Py_CLEAR(result);
        Py_XDECREF(done);
    }
    return result;
}

/* (describe, fetcher, starts, stops, report, wanted, in_a_pass), with int64 buffers: a list, or an array of marks. */
static PyObject *read_many(PyObject *self, PyObject *args) {
    PyObject *describe, *fetcher, *report, *result = NULL;
    Py_buffer starts, stops;
    int wanted, in_a_pass;
    if (!PyArg_ParseTuple(args, "OOy*y*Oip", &describe, &fetcher, &starts, &stops, &report, &wanted, &in_a_pass))
        return NULL;
    size_t count = MIN(starts.len, stops.len) / 8;
    Rows *ranges = calloc(count + 1, sizeof(Rows));
    for (size_t k = 0; ranges && k < count; k++) {
        memcpy(&ranges[k].start, (char *)starts.buf + 8 * k, 8);
        memcpy(&ranges[k].stop, (char *)stops.buf + 8 * k, 8);
    }
    if (!ranges) PyErr_NoMemory();
    else result = read_ranges((Gatherer *)self, describe, fetcher, ranges, count, wanted, NULL, in_a_pass, report);
    free(ranges);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&stops);
    return result;
}

/* (describe, fetcher, position, report): a list of one row's values, or an array of marks. */
static PyObject *read_one(PyObject *self, PyObject *args) {
    PyObject *describe, *fetcher, *report;
    long long position;
    if (!PyArg_ParseTuple(args, "OOLO", &describe, &fetcher, &position, &report)) return NULL;
    Rows range = {position, (int64_t)((uint64_t)position + 1), 0, 0};
    return read_ranges((Gatherer *)self, describe, fetcher, &range, 1, ONE_ROW, NULL, false, report);
}

/* (describe, fetcher, an int64 buffer of the positions and then the items as a Read has them, report): as read_many. */
static PyObject *read_items(PyObject *self, PyObject *args) {
    PyObject *describe, *fetcher, *report, *result = NULL;
    Py_buffer wanted;
    if (!PyArg_ParseTuple(args, "OOy*O", &describe, &fetcher, &wanted, &report)) return NULL;
    size_t count = wanted.len / 8 / (1 + 2 * ((Gatherer *)self)->num_columns);
    Rows *ranges = calloc(count + 1, sizeof(Rows));
    int64_t *numbers = malloc(wanted.len + 8);
    if (ranges && numbers) {
        memcpy(numbers, wanted.buf, wanted.len);
        for (size_t k = 0; k < count; k++) ranges[k] = (Rows){numbers[k], (int64_t)((uint64_t)numbers[k] + 1), 0, 0};
        result = read_ranges((Gatherer *)self, describe, fetcher, ranges, count, ITEMS, numbers + count, false, report);
    } else {
        PyErr_NoMemory();
    }
    free(ranges), free(numbers);
    PyBuffer_Release(&wanted);
    return result;
}

/* The size of its cache of blocks, if that has grown much since it was last given, and otherwise 0. */
static PyObject *new_weight(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Gatherer *self = (Gatherer *)object;
    bool has_grown = self->cached_bytes > self->weighed_bytes + (256 << 10);
    return PyLong_FromSize_t(has_grown ? self->weighed_bytes = self->cached_bytes : 0);
}

static bool parse_spec(PyObject *tuple, Spec *spec) {
    PyObject *shape;
    if (!PyArg_ParseTuple(tuple, "O!niO", &PyArrayDescr_Type, &spec->dtype, &spec->width, &spec->kind, &shape))
        return false;
    spec->rank = shape == Py_None ? -1 : PyArray_IntpFromSequence(shape, spec->dims, MAX_AXES);
    spec->is_fixed = spec->rank >= 0;
    for (int k = 0; k < MIN(spec->rank, MAX_AXES); k++) spec->is_fixed &= spec->dims[k] >= 0;
    return !PyErr_Occurred();
}

/* (shard_starts as the bytes of int64s, a tuple of (dtype, width, kind, shape), columns_in, np.empty or the like) */
static PyObject *new_gatherer(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *starts, *specs, *columns_in, *empty;
    if (!PyArg_ParseTuple(args, "SO!OO", &starts, &PyTuple_Type, &specs, &columns_in, &empty)) return NULL;
    Gatherer *self = (Gatherer *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args), self->columns_in = columns_in, self->empty = empty;
    self->shard_starts = (const int64_t *)PyBytes_AS_STRING(starts);
    self->num_shards = PyBytes_GET_SIZE(starts) / 8 - 1;
    self->num_columns = PyTuple_GET_SIZE(specs);
    self->specs = calloc(self->num_columns + 1, sizeof(Spec));
    self->cache = calloc(SLOTS, sizeof(Block *));
    bool ok = (self->specs && self->cache) || PyErr_NoMemory();
    for (size_t k = 0; ok && k < self->num_columns; k++) ok = parse_spec(PyTuple_GET_ITEM(specs, k), self->specs + k);
    if (!ok) Py_CLEAR(self);
    return (PyObject *)self;
}

static void free_gatherer(PyObject *object) {
    Gatherer *self = (Gatherer *)object;
    for (size_t slot = 0; self->cached_bytes; slot++) evict(self, self->cache + slot);
    for (Known *known; (known = self->known); free(known)) self->known = known->next;
    free(self->cache), free(self->specs);
    Py_XDECREF(self->arguments);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef methods[] = {
    {"read", read_many, METH_VARARGS, NULL}, {"read_one", read_one, METH_VARARGS, NULL},
    {"read_items", read_items, METH_VARARGS, NULL}, {"new_weight", new_weight, METH_NOARGS, NULL}, {0}};

static PyTypeObject GathererType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "snapshot_io._kernels._compiled.Gatherer",
    .tp_basicsize = sizeof(Gatherer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_gatherer,
    .tp_dealloc = free_gatherer,
    .tp_methods = methods,
};

int add_gather(PyObject *module) {
    uint8 = PyArray_DescrFromType(NPY_UINT8), int64 = PyArray_DescrFromType(NPY_INT64);
    return PyModule_AddType(module, &GathererType);
}
#endif
