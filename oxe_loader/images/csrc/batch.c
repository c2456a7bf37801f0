/* The loop over a batch. It is in C because each decode pushes the interpreter out of the CPU's caches, which makes
 * a few lines of Python between two decodes hold the GIL several times longer than they seem to.
 *
 * The kernel decodes plain JPEGs as it draws them, all in one break from the GIL. The libraries that decode the rest
 * release it themselves. The kernel takes a group of their images at a time, so that the GIL changes hands seldom and
 * the pixels are still in a cache.
 */
#include "batch.h"

#define GROUP_BYTES (3 << 18)
#define ROW_BYTES (PARAMETER_COUNT * sizeof(float))

typedef enum { LEFT, BLANK, REPEAT, ARRAY, PLAIN_JPEG, JPEG, PNG } Kind;

typedef struct {
    Kind kind;
    Py_buffer stored, decoded;
    int height, width, channels;
    int out_height, out_width; /* without a letterbox's bars */
    size_t offset, length;     /* of a PNG's compressed data, in the workspace */
    Jpeg jpeg;
} Item;

static size_t rgb_bytes(const Item *item) { return (size_t)item->height * item->width * 3; }
static size_t line_bytes(const Item *item) { return (size_t)item->width * item->channels + 1; }
static int between(int64_t value, int low, int high) { return value < low ? low : value > high ? high : (int)value; }

static bool repeats(const char *rows, size_t size, Py_ssize_t place) {
    return !rows || !memcmp(rows + place * size, rows + (place - 1) * size, size);
}

static Kind read_size(Item *item) {
    const Py_buffer *view = &item->stored;
    if (view->format && strcmp(view->format, "B")) return LEFT;
    if (view->ndim == 3 && view->shape[2] == 3 && view->shape[0] <= MAX_SIDE && view->shape[1] <= MAX_SIDE) {
        item->height = (int)view->shape[0], item->width = (int)view->shape[1];
        return ARRAY;
    }
    if (view->ndim == 1 && read_jpeg(view->buf, view->len, &item->jpeg)) {
        item->height = item->jpeg.height, item->width = item->jpeg.width;
        return PLAIN_JPEG;
    }
    Header header = view->ndim == 1 ? read_header(view->buf, view->len) : (Header){0};
    item->height = header.height, item->width = header.width, item->channels = header.channels;
    return header.bits != 8 ? LEFT : header.format == FORMAT_JPEG ? JPEG : PNG;
}

/* Only whole quotients keep the image's geometry, and only these factors have fast code in libjpeg. */
static int reduction(const Batch *batch, const Item *item) {
    int factor = batch->scaled_decode ? 8 : 1;
    while (factor > 1 && (item->height % factor || item->width % factor || item->height < factor * item->out_height ||
                          item->width < factor * item->out_width))
        factor /= 2;
    return factor;
}

static Kind classify(const Batch *batch, PyObject *images, Py_ssize_t place, Item *item) {
    PyObject *image = PyTuple_GET_ITEM(images, place);
    if (image == Py_None) return BLANK;
    if (place && image == PyTuple_GET_ITEM(images, place - 1) && repeats(batch->parameters, ROW_BYTES, place) &&
        repeats(batch->flips, 1, place))
        return REPEAT;
    if (PyObject_GetBuffer(image, &item->stored, PyBUF_ND | PyBUF_FORMAT)) {
        PyErr_Clear();
        return LEFT;
    }
    Kind kind = read_size(item);
    int64_t height = item->height, width = item->width;
    if (height < 1 || width < 1 || height * width > batch->max_pixels) return LEFT;
    if (batch->exact_size && (height != batch->height || width != batch->width)) return LEFT;
    item->out_height = batch->letterbox ? between(height * batch->width / width, 1, batch->height) : batch->height;
    item->out_width = batch->letterbox ? between(width * batch->height / height, 1, batch->width) : batch->width;
    return kind == PLAIN_JPEG && (!batch->kernel->decode_jpeg || reduction(batch, item) > 1) ? JPEG : kind;
}

/* Shares out memory for the PNGs' compressed data, and returns where the group ends. */
static Py_ssize_t plan_group(Item *items, Py_ssize_t place, Py_ssize_t count, size_t *memory) {
    for (size_t decoded = 0; place < count; place++) {
        Item *item = &items[place];
        if (item->kind != JPEG && item->kind != PNG) continue;
        if (decoded >= GROUP_BYTES) break;
        decoded += rgb_bytes(item);
        item->offset = *memory;
        *memory += item->length = item->kind == PNG ? item->stored.len : 0;
    }
    return place;
}

/* simplejpeg allocates the pixels: malloc hands back the same blocks, sooner than NumPy wraps a buffer of ours. */
static bool decode_jpeg(const Batch *batch, Item *item) {
    static PyObject *rgb;
    if (!rgb && !(rgb = PyUnicode_InternFromString("RGB"))) return false;
    int factor = reduction(batch, item);
    /* data, colorspace, fastdct, fastupsample, min_height, min_width */
    PyObject *pixels = PyObject_CallFunction(batch->decode_jpeg, "OOOOii", item->stored.obj, rgb, Py_True, Py_False,
                                             item->height / factor, item->width / factor);
    const Py_buffer *view = &item->decoded;
    bool good = pixels && !PyObject_GetBuffer(pixels, &item->decoded, PyBUF_ND) && view->ndim == 3 &&
                view->shape[2] == 3 && view->len && view->shape[0] <= item->height && view->shape[1] <= item->width;
    Py_XDECREF(pixels);
    if (good) item->height = (int)view->shape[0], item->width = (int)view->shape[1];
    return good;
}

static bool inflate_png(const Batch *batch, Item *item) {
    static PyObject *decompress, *eof;
    if (!decompress && !(decompress = PyUnicode_InternFromString("decompress"))) return false;
    if (!eof && !(eof = PyUnicode_InternFromString("eof"))) return false;
    size_t size = item->height * line_bytes(item);
    char *joined = (char *)batch->space->compressed.data + item->offset;
    PyObject *compressed = PyMemoryView_FromMemory(joined, item->length, PyBUF_READ);
    PyObject *limit = compressed ? PyLong_FromSize_t(size + 1) : NULL;
    PyObject *inflater = limit ? PyObject_CallNoArgs(batch->new_inflater) : NULL;
    PyObject *lines = inflater ? PyObject_CallMethodObjArgs(inflater, decompress, compressed, limit, NULL) : NULL;
    PyObject *ended = lines ? PyObject_GetAttr(inflater, eof) : NULL;
    bool good = ended && PyObject_IsTrue(ended) == 1 && !PyObject_GetBuffer(lines, &item->decoded, PyBUF_SIMPLE) &&
                (size_t)item->decoded.len == size;
    Py_XDECREF(ended);
    Py_XDECREF(lines);
    Py_XDECREF(inflater);
    Py_XDECREF(limit);
    Py_XDECREF(compressed);
    return good;
}

/* False only for an exception that must reach the caller, such as KeyboardInterrupt. */
static bool decode(const Batch *batch, Item *item) {
    if (item->kind != JPEG && item->kind != PNG) return true;
    if (!(item->kind == JPEG ? decode_jpeg(batch, item) : inflate_png(batch, item))) item->kind = LEFT;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return true;
}

static bool has_known_filters(const Item *item) {
    for (int y = 0; y < item->height; y++)
        if (((const uint8_t *)item->decoded.buf)[y * line_bytes(item)] > 4) return false;
    return true;
}

/* Only the rows that the crop needs. No data if the library should look at the file. */
static Pixels decode_plain_jpeg(const Batch *batch, const Item *item, const float *parameters) {
    Workspace *space = batch->space;
    Axis down;
    int first, stop;
    const float *crop = parameters ? parameters + CROP_Y0 : NULL;
    if (!plan_axis(space, space->axes, item->height, item->out_height, FULL, crop, &down)) return (Pixels){0};
    span(&down, 0, item->out_height, &first, &stop);
    return batch->kernel->decode_jpeg(space, &item->jpeg, first, stop);
}

static bool draw_levels(const Batch *batch, Item *item, Py_ssize_t place, uint8_t *out) {
    size_t plane = (size_t)batch->height * batch->width, step = batch->planar ? 1 : 3, stride = batch->width * step;
    if (item->out_height < batch->height || item->out_width < batch->width) memset(out, 0, 3 * plane);
    if (item->kind == BLANK) return true;

    float row[PARAMETER_COUNT];
    const float *parameters = batch->parameters ? memcpy(row, batch->parameters + place * ROW_BYTES, ROW_BYTES) : NULL;
    Pixels source = {item->kind == ARRAY ? item->stored.buf : item->decoded.buf, item->height, item->width,
                     (size_t)item->width * 3};
    if (item->kind == PLAIN_JPEG && !(source = decode_plain_jpeg(batch, item, parameters)).data)
        return item->kind = LEFT, true;
    if (item->kind == PNG) {
        source = batch->kernel->unfilter(batch->space, source.data, source.height, source.width, item->channels);
        source = as_rgb(batch->space, source, item->channels);
    }
    out += (batch->height - item->out_height) / 2 * stride + (batch->width - item->out_width) / 2 * step;
    Target target = {out, item->out_height, item->out_width, stride, batch->planar ? plane : 0};
    bool flip = batch->flips && batch->flips[place];
    return source.data && batch->kernel->render(batch->space, source, target, parameters, flip);
}

/* Runs without the GIL. False if memory ran out. */
static bool draw(const Batch *batch, Item *item, Py_ssize_t place) {
    size_t pixels = (size_t)batch->height * batch->width, size = 3 * pixels * batch->table.item_size;
    uint8_t *out = batch->outs + place * size;
    if ((item->kind == REPEAT && item[-1].kind == LEFT) || (item->kind == PNG && !has_known_filters(item)))
        item->kind = LEFT;
    if (item->kind == LEFT) return true;
    if (item->kind == REPEAT) return memcpy(out, out - size, size), true;
    if (!batch->table.entries) return draw_levels(batch, item, place, out);
    uint8_t *levels = reserve(&batch->space->levels, 3 * pixels);
    if (!levels || !draw_levels(batch, item, place, levels)) return false;
    look_up(batch->kernel, batch->table, levels, out, pixels, batch->planar, batch->planar);
    return true;
}

/* Each turn draws the group that is decoded, prepares the next one in the same break from the GIL, and decodes it. */
static bool run(const Batch *batch, Item *items, Py_ssize_t count) {
    for (Py_ssize_t drawn = 0, decoded = 0; drawn < count;) {
        size_t memory = 0;
        bool good = true;
        Py_ssize_t stop = plan_group(items, decoded, count, &memory);
        PyThreadState *thread = drawn < decoded || memory ? PyEval_SaveThread() : NULL;
        for (Py_ssize_t i = drawn; good && i < decoded; i++) good = draw(batch, &items[i], i);
        uint8_t *joined = memory ? reserve(&batch->space->compressed, memory) : NULL;
        good = good && (joined || !memory);
        for (Item *item = items + decoded; good && item < items + stop; item++)
            if (item->kind == PNG)
                item->length = join_png_data(item->stored.buf, item->stored.len, joined + item->offset, item->length);
        if (thread) PyEval_RestoreThread(thread);
        if (!good) return PyErr_NoMemory(), false;
        for (; drawn < decoded; drawn++) PyBuffer_Release(&items[drawn].decoded);
        for (; decoded < stop; decoded++)
            if (!decode(batch, &items[decoded])) return false;
    }
    return true;
}

PyObject *render_batch(const Batch *batch, PyObject *images) {
    Py_ssize_t count = PyTuple_GET_SIZE(images);
    Item *items = PyMem_Calloc(count + 1, sizeof *items);
    if (!items) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) items[i].kind = classify(batch, images, i, &items[i]);
    PyObject *left = run(batch, items, count) ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyBuffer_Release(&items[i].stored);
        PyBuffer_Release(&items[i].decoded);
        if (!left || items[i].kind != LEFT) continue;
        PyObject *place = PyLong_FromSsize_t(i);
        if (!place || PyList_Append(left, place)) Py_CLEAR(left);
        Py_XDECREF(place);
    }
    PyMem_Free(items);
    trim_workspace(batch->space, LARGEST_KEPT_BUFFER);
    return left;
}
