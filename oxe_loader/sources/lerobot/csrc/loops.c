/* The two loops over parquet pages that are too slow in Python. parquet/loops.py has their twins. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

static PyObject *snappy_fragment(PyObject *self, PyObject *args) {
    Py_buffer view;
    long long wanted;
    if (!PyArg_ParseTuple(args, "y*L", &view, &wanted)) return NULL;
    const uint8_t *data = view.buf;
    long long size = view.len, at = 0, produced = 0;
    while (produced < wanted && at < size) {
        int tag = data[at], kind = tag & 3;
        long long length = (tag >> 2) + 1, stored;
        if (kind == 0) {
            int extra = length > 60 ? (int)length - 60 : 0;
            if (at + 1 + extra > size) break;
            if (extra) {
                length = 1;
                for (int i = 0; i < extra; i++) length += (long long)data[at + 1 + i] << (8 * i);
            }
            stored = 1 + extra + length;
        } else if (kind == 1) {
            length = ((tag >> 2) & 7) + 4;
            stored = 2;
        } else {
            stored = kind == 2 ? 3 : 5;
        }
        if (at + stored > size) break;
        at += stored;
        produced += length;
    }
    PyBuffer_Release(&view);
    return Py_BuildValue("LL", at, produced);
}

static int decode_runs(const uint8_t *data, uint64_t size, int width, uint32_t *out, uint64_t count) {
    uint64_t at = 0, done = 0, mask = ((uint64_t)1 << width) - 1;
    while (done < count) {
        uint64_t header = 0;
        for (int shift = 0;; shift += 7) {
            if (at >= size || shift > 28) return 0;
            header |= (uint64_t)(data[at] & 127) << shift;
            if (data[at++] < 128) break;
        }
        uint64_t length = header & 1 ? (header >> 1) * 8 : header >> 1;
        if (length > count - done) length = count - done;
        uint64_t stored = ((header & 1 ? length : 1) * width + 7) / 8, bits = 0;
        if (stored > size - at) return 0;
        if (header & 1) {
            int held = 0;
            for (uint64_t i = 0; i < length; i++, bits >>= width, held -= width) {
                for (; held < width; held += 8) bits |= (uint64_t)data[at++] << held;
                out[done + i] = (uint32_t)(bits & mask);
            }
        } else {
            for (uint64_t i = 0; i < stored; i++) bits |= (uint64_t)data[at++] << (8 * i);
            for (uint64_t i = 0; i < length; i++) out[done + i] = (uint32_t)bits;
        }
        done += length;
    }
    return 1;
}

static PyObject *unpack_runs(PyObject *self, PyObject *args) {
    Py_buffer data, out;
    int width, whole = 0;
    if (!PyArg_ParseTuple(args, "y*iw*", &data, &width, &out)) return NULL;
    if (width >= 0 && width <= 32) {
        Py_BEGIN_ALLOW_THREADS
        whole = decode_runs(data.buf, (uint64_t)data.len, width, out.buf, (uint64_t)out.len / 4);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return PyBool_FromLong(whole);
}

static PyMethodDef methods[] = {
    {"snappy_fragment", snappy_fragment, METH_VARARGS, NULL},
    {"unpack_runs", unpack_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
