/* Reading, checking and decoding the pages that hold some values, and copying the values to their places. */
#ifndef _WIN32
#include "gather.h"

#include <errno.h>
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#define RUN_BYTES (192 << 10)     /* What one read decodes to, so that both stay in the processor's cache. */
#define KEPT_BYTES (2 << 20)    /* What one read may ask to keep of small streams. Past that, they are like others. */
#define WAITING_BYTES (2 << 20) /* What one call of zstd decodes to. */

typedef struct {
    size_t page, from, size, stride;
    uint8_t *to;
} Copy;

void *extend(Buffer *buffer, size_t size) {
    if (!buffer->data || size > buffer->capacity - buffer->size) {
        size_t capacity = MAX(2 * buffer->capacity, buffer->size + size) + 256;
        uint8_t *data = realloc(buffer->data, capacity);
        if (!data) return NULL;
        buffer->data = data, buffer->capacity = capacity;
    }
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

static bool append(Buffer *buffer, const void *data, size_t size) {
    void *to = extend(buffer, size);
    return to && memcpy(to, data, size);
}

static uint8_t *scratch(Buffer *buffer, size_t size) {
    buffer->size = 0;
    return extend(buffer, size);
}

static double now(const Job *job) {
    struct timespec time = {0};
    if (job->measures) clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static bool count_time(Job *job, int stage, double start, size_t size) {
    job->seconds[stage] += now(job) - start;
    job->bytes[stage] += size;
    return true;
}

static int by_place(const void *a, const void *b) {
    const Need *first = a, *second = b;
    if (first->shard != second->shard) return first->shard > second->shard ? 1 : -1;
    if (first->offset != second->offset) return first->offset > second->offset ? 1 : -1;
    return (first->size > second->size) - (first->size < second->size);
}

/* Where some bytes of the present shard lie among the buffers, or NULL. */
static const uint8_t *fetched_at(const Job *job, uint64_t offset, uint64_t size) {
    Need past = {job->source->shard, offset, UINT64_MAX, 0};
    for (const Fetched *step = job->fetched; step < job->fetched + STEPS; step++) {
        const Need *needs = (const Need *)step->needs.data;
        size_t low = 0;
        for (size_t high = step->count, middle; low < high;)
            if (by_place(needs + (middle = (low + high) / 2), &past) <= 0) low = middle + 1;
            else high = middle;
        if (!low || needs[low - 1].shard != past.shard) continue;
        uint64_t skipped = offset - needs[low - 1].offset, length = step->views[low - 1].len;
        if (skipped <= length && size <= length - skipped) return (const uint8_t *)step->views[low - 1].buf + skipped;
    }
    return NULL;
}

bool need(Job *job, uint64_t offset, uint64_t size, int kind) {
    if (kind != DICTIONARY && (!size || fetched_at(job, offset, size))) return true;
    /* A short range takes more memory than its bytes, and may be joined to the next across a gap. */
    job->planned_bytes += MAX(size, 4 * SMALL_STREAM_BYTES);
    job->kept_bytes += kind == KEPT && job->step != job->fetched + HEADERS ? size + 512 : 0;
    return append(&job->step->needs, &(Need){job->source->shard, offset, size, kind}, sizeof(Need));
}

static void release(Fetched *step) {
    while (step->count) PyBuffer_Release(step->views + --step->count);
    free(step->views), free(step->needs.data);
    *step = (Fetched){0};
}

void start_planning(Job *job, int step) {
    job->step = job->fetched + step, job->is_planning = true, job->planned_bytes = 0;
    if (!job->step->needs.data) return;
    take_gil(job);
    release(job->step);
    release_gil(job);
}

bool fetch_needs(Job *job, PyObject *fetcher) {
    Fetched *step = job->step;
    size_t count = step->needs.size / sizeof(Need);
    job->is_planning = false;
    if (!count || job->has_raised) return !job->has_raised;
    qsort(step->needs.data, count, sizeof(Need), by_place);
    if (!(step->views = malloc(count * sizeof(Py_buffer)))) return false;
    take_gil(job);
    PyObject *buffers = PyObject_CallFunction(fetcher, "y#", step->needs.data, step->needs.size);
    for (bool ok = buffers; ok && step->count < count; step->count += ok) {
        PyObject *buffer = PySequence_GetItem(buffers, step->count);
        ok = buffer && PyObject_GetBuffer(buffer, step->views + step->count, PyBUF_SIMPLE) == 0;
        Py_XDECREF(buffer);
    }
    Py_XDECREF(buffers);
    job->has_raised = PyErr_Occurred();
    release_gil(job);
    return !job->has_raised;
}

static bool read_exactly(Job *job, uint64_t offset, size_t size, uint8_t *to) {
    if (!*job->source->path) {
        const uint8_t *from = fetched_at(job, offset, size);
        return from ? memcpy(to, from, size), true : !size;
    }
    double start = now(job);
    if (job->opened != job->source) {
        if (job->opened) close(job->descriptor);
        job->descriptor = open(job->source->path, O_RDONLY | O_CLOEXEC);
        job->opened = job->descriptor < 0 ? NULL : job->source;
    }
    for (size_t done = 0; done < size;) {
        ssize_t got = job->opened ? pread(job->descriptor, to + done, size - done, (off_t)(offset + done)) : 0;
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        done += MAX(got, 0);
    }
    return count_time(job, STORAGE, start, size);
}

bool read_checked(Job *job, uint64_t offset, size_t size, uint8_t *to, uint32_t crc) {
    return read_exactly(job, offset, size, to) && checksum(0, to, size) == crc;
}

static size_t bound(const Stream *stream, size_t page) {
    return stream->bounds ? stream->bounds[page] : MIN(page * stream->encoding.page_bytes, stream->size);
}

static size_t stored_size(const Stream *stream) {
    return bound(stream, (stream->size + stream->encoding.page_bytes - 1) / stream->encoding.page_bytes);
}

static bool is_kept_whole(const Job *job, const Stream *stream) {
    return stored_size(stream) <= SMALL_STREAM_BYTES && job->kept_bytes < KEPT_BYTES;
}

bool need_whole(Job *job, const Tensor *tensor, bool is_table) {
    bool ok = true;
    for (const Stream *stream = tensor->streams; stream < tensor->streams + tensor->num_streams; stream++) {
        if (stream->dictionary) ok &= need(job, stream->dictionary, 0, DICTIONARY);
        if (is_table || job->wants_whole_block || is_kept_whole(job, stream))
            ok &= need(job, stream->offset, stored_size(stream), job->wants_whole_block ? ONCE : KEPT);
    }
    return ok;
}

static uint32_t checksum_before(const Stream *stream, size_t page) {
    uint32_t crc = 0;
    if (page) memcpy(&crc, stream->checksums + 4 * (page - 1), 4);
    return crc;
}

static bool read_pages(Job *job, const Stream *stream, size_t first, size_t last, uint8_t *to) {
    size_t origin = bound(stream, first), size = bound(stream, last) - origin, sizes[3];
    if (!to || !read_exactly(job, stream->offset + origin, size, to)) return false;
    double start = now(job);
    size_t cuts[] = {first, first + (last - first) / 3, first + 2 * (last - first) / 3, last};
    const uint8_t *data[3];
    uint32_t crcs[3];
    for (int k = 0; k < 3; k++) {
        data[k] = to + (bound(stream, cuts[k]) - origin);
        sizes[k] = bound(stream, cuts[k + 1]) - bound(stream, cuts[k]);
        crcs[k] = checksum_before(stream, cuts[k]);
    }
    checksum_three(crcs, data, sizes);
    for (int k = 0; k < 3; k++)
        if (crcs[k] != checksum_before(stream, cuts[k + 1])) return false;
    return count_time(job, CHECKSUM, start, size);
}

static void copy_from(const uint8_t *page, const Copy *copy) {
    const uint8_t *from = page + copy->from;
    uint8_t *to = copy->to;
    if (copy->stride > 1) {
        for (size_t i = 0, size = copy->size, stride = copy->stride; i < size; i++) to[i * stride] = from[i];
    } else if (to != from) {
        memcpy(to, from, copy->size);
    }
}

bool finish_fetching(Job *job) {
    size_t count = job->sizes.size / 8, held = 0;
    if (!count) return true;
    Py_buffer *views = malloc(count * sizeof *views);
    take_gil(job);
    double start = now(job);
    PyObject *pages = PyObject_CallFunction(job->inflate, "y#y#y#K", job->frames.data, job->frames.size,
                                            job->segments.data, job->segments.size, job->sizes.data, job->sizes.size,
                                            job->dictionary);
    bool ok = views && pages && pages != Py_None && count_time(job, CODEC, start, job->waiting_bytes);
    while (ok && held < count) {
        PyObject *page = PySequence_GetItem(pages, held);
        ok = page && PyObject_GetBuffer(page, views + held, PyBUF_SIMPLE) == 0;
        if (ok) ok = (uint64_t)views[held].len == ((uint64_t *)job->sizes.data)[held], held++;
        Py_XDECREF(page);
    }
    job->has_raised = PyErr_Occurred();
    if (ok) {
        /* A short copy takes less time than getting the GIL back would. */
        bool is_long = job->waiting_bytes > RUN_BYTES;
        if (is_long) release_gil(job);
        const Copy *copies = (const Copy *)job->copies.data;
        for (size_t k = 0; k < job->copies.size / sizeof(Copy); k++) copy_from(views[copies[k].page].buf, copies + k);
        if (is_long) take_gil(job);
    }
    while (held) PyBuffer_Release(views + --held);
    Py_XDECREF(pages);
    release_gil(job);
    free(views);
    forget_waiting(job);
    return ok;
}

static const void *spellings_of(Job *job, unsigned long long dictionary) {
    if (!job->spellings || job->phrases != dictionary) {
        take_gil(job);
        Py_XSETREF(job->spellings, PyObject_CallFunction(job->source->find_spellings, "K", job->phrases = dictionary));
        job->has_raised = PyErr_Occurred();
        if (!table_in(job->spellings, SPELLINGS_BYTES)) Py_CLEAR(job->spellings);
        release_gil(job);
    }
    return job->spellings ? PyArray_DATA((PyArrayObject *)job->spellings) : NULL;
}

static bool covers(const Want *want, size_t scale, uint64_t start, uint64_t stop) {
    return want->start * scale <= start && stop <= want->stop * scale;
}

/* A value is `scale` bytes of the stream. They go to every `stride`th byte of its place, from byte `plane` on. */
static bool fetch_stream(Job *job, const Stream *stream, const Want *want, const Want *end, size_t scale, size_t stride,
                         size_t plane) {
    Encoding encoding = stream->encoding;
    size_t page_bytes = encoding.page_bytes, codec = encoding.codec;
    if (job->is_planning && is_kept_whole(job, stream)) return need(job, stream->offset, stored_size(stream), KEPT);
    if (codec == PHRASES && !job->is_planning && !(encoding.table = spellings_of(job, stream->dictionary))) return false;
    for (size_t first = 0, last; want < end; first = last) {
        last = first = MAX(first, want->start * scale / page_bytes);
        if (want->stop * scale <= first * page_bytes) {
            want++;
            continue;
        }
        size_t limit = first + MAX(1, RUN_BYTES / page_bytes);
        for (const Want *next = want; next < end && last < limit; next++) {
            if (next->start * scale >= (last + 1) * page_bytes) break;
            if (next->stop * scale > last * page_bytes) last = MIN(limit, (next->stop * scale - 1) / page_bytes + 1);
        }
        size_t origin = bound(stream, first), size = bound(stream, last) - origin;
        uint8_t *stored;
        if (job->is_planning) {
            if (!need(job, stream->offset + origin, size, ONCE)) return false;
            continue;
        }
        if (codec == ZSTD) {
            bool is_full = job->waiting_bytes >= WAITING_BYTES;
            if ((is_full || job->dictionary != stream->dictionary) && !finish_fetching(job)) return false;
            job->dictionary = stream->dictionary, job->inflate = job->source->inflate;
            stored = extend(&job->frames, size);
        } else if (codec == RAW && stride == 1 && covers(want, scale, origin, origin + size)) {
            stored = want->to + (origin - want->start * scale);
        } else {
            stored = scratch(&job->stored, size);
        }
        if (!read_pages(job, stream, first, last, stored)) return false;
        for (size_t number = first; number < last; number++) {
            uint64_t start = number * page_bytes, stop = MIN(start + page_bytes, stream->size), own = stop - start;
            uint8_t *page = stored + (bound(stream, number) - origin);
            size_t stored_bytes = bound(stream, number + 1) - bound(stream, number);
            while (want->stop * scale <= start) want++;
            if (codec == ZSTD) {
                uint64_t segment[] = {page - job->frames.data, stored_bytes};
                if (!append(&job->segments, segment, sizeof segment) || !append(&job->sizes, &own, 8)) return false;
                job->waiting_bytes += own;
            } else if (codec != RAW) {
                bool is_wanted_whole = stride == 1 && covers(want, scale, start, stop);
                uint8_t *to = is_wanted_whole ? want->to + (start - want->start * scale) : scratch(&job->page, own);
                double begun = now(job);
                if (!to || !decode_page(&encoding, page, stored_bytes, to, own)) return false;
                count_time(job, CODEC, begun, own);
                page = to;
            }
            for (const Want *next = want; next < end && next->start * scale < stop; next++) {
                size_t from = MAX(start, next->start * scale), until = MIN(stop, next->stop * scale);
                if (from >= until) continue;
                uint8_t *to = next->to + (from - next->start * scale) * stride + plane;
                Copy copy = {job->sizes.size / 8 - 1, from - start, until - from, stride, to};
                if (codec != ZSTD) copy_from(page, &copy);
                else if (!append(&job->copies, &copy, sizeof copy)) return false;
            }
        }
    }
    return true;
}

bool fetch(Job *job, const Tensor *tensor, const Want *wants, size_t count) {
    size_t width = tensor->width;
    if (!count) return true; /* `wants` may then be NULL. */
    if (!tensor->in_planes) return fetch_stream(job, tensor->streams, wants, wants + count, width, 1, 0);
    if (tensor->num_streams < width && !job->is_planning)
        for (size_t k = 0; k < count; k++) memset(wants[k].to, 0, (wants[k].stop - wants[k].start) * width);
    for (size_t plane = 0; plane < tensor->num_streams; plane++)
        if (!fetch_stream(job, tensor->streams + plane, wants, wants + count, 1, width, plane)) return false;
    return true;
}

void end_job(Job *job) {
    if (job->opened) close(job->descriptor);
    Py_XDECREF(job->spellings);
    for (int step = 0; step < STEPS; step++) release(job->fetched + step);
    Buffer *buffers[] = {&job->stored, &job->page, &job->frames, &job->segments, &job->sizes, &job->copies};
    for (size_t k = 0; k < sizeof buffers / sizeof *buffers; k++) free(buffers[k]->data);
}
#endif
