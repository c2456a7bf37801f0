/* The loops over a tf.train.Example that Python is too slow for. wire_reference.py says what each function does. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "../../../crc32c.h"

#define WORTH_RELEASING_GIL 65536 /* bytes; below this, getting the lock back costs more than the loop */

static const char OVERRUN[] = "a field runs past the end of its message";
static const char BAD_VARINT[] = "a number is cut short or too long";
static const char BAD_FIELD[] = "a field is of an unknown kind";
static const char NOT_PACKED[] = "a list of numbers is not stored in one packed run";

typedef struct {
    const uint8_t *at, *end;
} Span;

static PyObject *refuse(const char *cause) {
    PyErr_SetString(PyExc_ValueError, cause);
    return NULL;
}

static PyThreadState *release_for(Py_ssize_t bytes) { return bytes >= WORTH_RELEASING_GIL ? PyEval_SaveThread() : NULL; }

static void reacquire(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

static void store64(char *array, Py_ssize_t index, int64_t value) { memcpy(array + 8 * index, &value, 8); }

static int64_t load64(const void *array, Py_ssize_t index) {
    int64_t value;
    memcpy(&value, (const char *)array + 8 * index, 8);
    return value;
}

/* ---- Protobuf. Functions that return text return NULL on success, and else the cause. ---- */

static inline const char *take_varint(Span *span, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && span->at < span->end; shift += 7) {
        uint8_t byte = *span->at++;
        *value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return NULL;
    }
    return BAD_VARINT;
}

static const char *take_field(Span *span, uint64_t *tag, Span *body) {
    uint64_t length = 0, ignored;
    const char *cause = take_varint(span, tag);
    if (cause) return cause;
    switch (*tag & 7) {
        case 0: cause = take_varint(span, &ignored); break;
        case 1: length = 8; break;
        case 2: cause = take_varint(span, &length); break;
        case 5: length = 4; break;
        default: cause = BAD_FIELD;
    }
    if (cause) return cause;
    if (length > (uint64_t)(span->end - span->at)) return OVERRUN;
    body->at = span->at;
    body->end = span->at += length;
    return NULL;
}

#define MESSAGE(number) ((number) << 3 | 2)

static const char *read_entry(Span entry, Span *key, int *kind, Span *list) {
    uint64_t tag;
    Span body, inner;
    const char *cause;
    *key = *list = (Span){entry.at, entry.at};
    *kind = 0;
    while (entry.at < entry.end) {
        if ((cause = take_field(&entry, &tag, &body))) return cause;
        if (tag == MESSAGE(1)) *key = body;
        while (tag == MESSAGE(2) && body.at < body.end) {
            uint64_t inner_tag;
            if ((cause = take_field(&body, &inner_tag, &inner))) return cause;
            if (*kind || (inner_tag != MESSAGE(1) && inner_tag != MESSAGE(2) && inner_tag != MESSAGE(3))) return BAD_FIELD;
            *kind = (int)(inner_tag >> 3);
            *list = inner;
        }
    }
    if (*kind < 2 || list->at == list->end) return NULL;
    if ((cause = take_field(list, &tag, &body))) return cause;
    if (tag != MESSAGE(1) || list->at != list->end) return NOT_PACKED;
    *list = body;
    return NULL;
}

static PyObject *find_lists(PyObject *self, PyObject *argument) {
    Py_buffer record;
    if (PyObject_GetBuffer(argument, &record, PyBUF_SIMPLE)) return NULL;
    const uint8_t *base = record.buf;
    Span example = {base, base + record.len}, features, entry, key, list;
    const char *cause = NULL;
    uint64_t tag, entry_tag;
    int kind;
    PyObject *lists = PyDict_New();
    while (lists && !cause && example.at < example.end && !(cause = take_field(&example, &tag, &features))) {
        while (lists && tag == MESSAGE(1) && features.at < features.end) {
            if ((cause = take_field(&features, &entry_tag, &entry))) break;
            if (entry_tag != MESSAGE(1)) continue;
            if ((cause = read_entry(entry, &key, &kind, &list))) break;
            PyObject *name = PyBytes_FromStringAndSize((const char *)key.at, key.end - key.at);
            PyObject *place = Py_BuildValue("inn", kind, (Py_ssize_t)(list.at - base), (Py_ssize_t)(list.end - base));
            if (!name || !place || PyDict_SetItem(lists, name, place)) Py_CLEAR(lists);
            Py_XDECREF(name);
            Py_XDECREF(place);
        }
    }
    PyBuffer_Release(&record);
    if (!cause) return lists;
    Py_XDECREF(lists);
    return refuse(cause);
}

/* Counts the values of a BytesList, and stores where the first `room` of them lie. */
static const char *walk_strings(Span list, char *spans, Py_ssize_t room, Py_ssize_t *count) {
    const uint8_t *base = list.at;
    uint64_t tag;
    Span value;
    for (*count = 0; list.at < list.end; ++*count) {
        const char *cause = take_field(&list, &tag, &value);
        if (cause) return cause;
        if (tag != MESSAGE(1)) return BAD_FIELD;
        if (*count < room) {
            store64(spans, 2 * *count, value.at - base);
            store64(spans, 2 * *count + 1, value.end - base);
        }
    }
    return NULL;
}

static PyObject *string_spans(PyObject *self, PyObject *argument) {
    Py_buffer data;
    if (PyObject_GetBuffer(argument, &data, PyBUF_SIMPLE)) return NULL;
    Span list = {data.buf, (const uint8_t *)data.buf + data.len};
    Py_ssize_t count;
    const char *cause = walk_strings(list, NULL, 0, &count);
    PyObject *spans = cause ? refuse(cause) : PyBytes_FromStringAndSize(NULL, 16 * count);
    if (spans) walk_strings(list, PyBytes_AS_STRING(spans), count, &count);
    PyBuffer_Release(&data);
    return spans;
}

static Py_ssize_t count_ends(const uint8_t *bytes, Py_ssize_t length) {
    Py_ssize_t count = 0;
    for (Py_ssize_t start = 0; start < length; start += 240) { /* byte-wide sums vectorise best */
        Py_ssize_t stop = length - start < 240 ? length : start + 240;
        uint8_t sum = 0;
        for (Py_ssize_t i = start; i < stop; i++) sum += bytes[i] < 128;
        count += sum;
    }
    return count;
}

static PyObject *count_varints(PyObject *self, PyObject *argument) {
    Py_buffer data;
    if (PyObject_GetBuffer(argument, &data, PyBUF_SIMPLE)) return NULL;
    const uint8_t *bytes = data.buf;
    PyThreadState *state = release_for(data.len);
    Py_ssize_t count = count_ends(bytes, data.len);
    reacquire(state);
    int cut_short = data.len && bytes[data.len - 1] >= 128;
    PyBuffer_Release(&data);
    return cut_short ? refuse(BAD_VARINT) : PyLong_FromSsize_t(count);
}

static PyObject *varint_offsets(PyObject *self, PyObject *arguments) {
    Py_buffer data, places;
    if (!PyArg_ParseTuple(arguments, "y*y*", &data, &places)) return NULL;
    Py_ssize_t count = places.len / 8, at = 0;
    PyObject *offsets = PyBytes_FromStringAndSize(NULL, 8 * count);
    int64_t passed = 0;
    int valid = 1;
    PyThreadState *state = release_for(data.len);
    for (Py_ssize_t i = 0; offsets && valid && i < count; i++) {
        int64_t place = load64(places.buf, i);
        while (passed < place && place - passed <= data.len - at) { /* n more numbers take at least n bytes */
            Py_ssize_t stride = (Py_ssize_t)(place - passed);
            passed += count_ends((const uint8_t *)data.buf + at, stride);
            at += stride;
        }
        valid = passed == place;
        store64(PyBytes_AS_STRING(offsets), i, at);
    }
    reacquire(state);
    PyBuffer_Release(&data);
    PyBuffer_Release(&places);
    if (valid) return offsets;
    Py_DECREF(offsets);
    return refuse(OVERRUN);
}

static PyObject *decode_varints(PyObject *self, PyObject *argument) {
    Py_buffer data;
    if (PyObject_GetBuffer(argument, &data, PyBUF_SIMPLE)) return NULL;
    Span span = {data.buf, (const uint8_t *)data.buf + data.len};
    Py_ssize_t count = count_ends(span.at, data.len);
    PyObject *values = PyBytes_FromStringAndSize(NULL, 8 * count);
    const char *cause = NULL;
    PyThreadState *state = release_for(data.len);
    for (Py_ssize_t i = 0; values && !cause && i < count; i++) {
        uint64_t value;
        cause = take_varint(&span, &value);
        store64(PyBytes_AS_STRING(values), i, (int64_t)value);
    }
    reacquire(state);
    PyBuffer_Release(&data);
    if (!values || (!cause && span.at == span.end)) return values;
    Py_DECREF(values);
    return refuse(BAD_VARINT);
}

/* ---- CRC-32C of many runs. Without the instruction, Python uses the crc32c package instead. ---- */

#ifdef CRC_AVAILABLE
#define LANES 3 /* the instruction takes three cycles, and one can start in each */

/* Keeps a run in every lane, and gives a lane the next run as soon as its own ends. */
CRC_TARGET static void checksum_runs(const uint8_t *base, const void *spans, Py_ssize_t count, char *results) {
    Span lane[LANES];
    uint64_t crc[LANES];
    Py_ssize_t run[LANES], next = 0;
    int busy = 0;
    while (busy || next < count) {
        for (; busy < LANES && next < count; busy++, next++) {
            lane[busy] = (Span){base + load64(spans, 2 * next), base + load64(spans, 2 * next + 1)};
            crc[busy] = 0xFFFFFFFF;
            run[busy] = next;
        }
        int shortest = 0;
        for (int i = 1; i < busy; i++)
            if (lane[i].end - lane[i].at < lane[shortest].end - lane[shortest].at) shortest = i;
        if (busy == LANES) {
            Py_ssize_t words = (lane[shortest].end - lane[shortest].at) / 8;
            uint64_t a = crc[0], b = crc[1], c = crc[2];
            for (Py_ssize_t word = 0; word < words; word++) {
                a = CRC_WORD(a, (uint64_t)load64(lane[0].at, word));
                b = CRC_WORD(b, (uint64_t)load64(lane[1].at, word));
                c = CRC_WORD(c, (uint64_t)load64(lane[2].at, word));
            }
            crc[0] = a, crc[1] = b, crc[2] = c;
            for (int i = 0; i < LANES; i++) lane[i].at += 8 * words;
        }
        Span rest = lane[shortest];
        uint64_t sum = crc[shortest];
        for (; rest.end - rest.at >= 8; rest.at += 8) sum = CRC_WORD(sum, (uint64_t)load64(rest.at, 0));
        for (; rest.at < rest.end; rest.at++) sum = CRC_BYTE((uint32_t)sum, *rest.at);
        uint32_t result = ~(uint32_t)sum;
        memcpy(results + 4 * run[shortest], &result, 4);
        busy--;
        lane[shortest] = lane[busy], crc[shortest] = crc[busy], run[shortest] = run[busy];
    }
}

static PyObject *checksums(PyObject *self, PyObject *arguments) {
    Py_buffer data, spans;
    if (!PyArg_ParseTuple(arguments, "y*y*", &data, &spans)) return NULL;
    Py_ssize_t count = spans.len / 16;
    int valid = 1;
    for (Py_ssize_t i = 0; i < count; i++) {
        int64_t start = load64(spans.buf, 2 * i), stop = load64(spans.buf, 2 * i + 1);
        valid &= 0 <= start && start <= stop && stop <= data.len;
    }
    PyObject *results = valid ? PyBytes_FromStringAndSize(NULL, 4 * count) : refuse(OVERRUN);
    if (results) {
        PyThreadState *state = release_for(data.len);
        checksum_runs(data.buf, spans.buf, count, PyBytes_AS_STRING(results));
        reacquire(state);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&spans);
    return results;
}

static PyMethodDef crc_methods[] = {{"checksums", checksums, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
#endif

static PyMethodDef methods[] = {
    {"find_lists", find_lists, METH_O, NULL},
    {"string_spans", string_spans, METH_O, NULL},
    {"count_varints", count_varints, METH_O, NULL},
    {"varint_offsets", varint_offsets, METH_VARARGS, NULL},
    {"decode_varints", decode_varints, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef CRC_AVAILABLE
    if (module && CRC_AVAILABLE && PyModule_AddFunctions(module, crc_methods)) Py_CLEAR(module);
#endif
    return module;
}
