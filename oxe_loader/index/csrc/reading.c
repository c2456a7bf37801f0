/* Reads and checksums many runs of bytes in one break from the GIL. reading.py describes it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../../crc32c.h"

#ifdef CRC_AVAILABLE
#define GAP 64            /* neighbours in a record are a few bytes apart, and share a system call */
#define MOST_JOINED 32
#define STRIPE 4096
#define LONGEST (1 << 26) /* a longer run is first checked against its file's size, by the caller */

typedef struct {
    int descriptor;
    const char *path; /* of a file that is not open */
    unsigned long long offset;
    unsigned length, crc;
    char *data;
    bool sound;
} Run;

/* Polynomials modulo CRC-32C's, with x^0 in the top bit. */
static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1 ? 0x82F63B78 : 0)) product ^= a >> 31 ? b : 0;
    return product;
}

static uint64_t word_at(const char *data) {
    uint64_t word;
    return memcpy(&word, data, sizeof word), word;
}

static uint32_t past_stripe; /* multiplying a checksum by this appends STRIPE zeros to its data */

/* The instruction takes three cycles, and one can start in each, so three stripes are summed side by side. */
CRC_TARGET static uint32_t checksum(const char *data, size_t size) {
    uint64_t crc = 0xFFFFFFFF;
    for (; size >= 3 * STRIPE; data += 3 * STRIPE, size -= 3 * STRIPE) {
        uint64_t second = 0, third = 0;
        for (const char *at = data; at < data + STRIPE; at += 8) {
            crc = CRC_WORD(crc, word_at(at));
            second = CRC_WORD(second, word_at(at + STRIPE));
            third = CRC_WORD(third, word_at(at + 2 * STRIPE));
        }
        crc = multiply(past_stripe, multiply(past_stripe, (uint32_t)crc) ^ (uint32_t)second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, word_at(data));
    while (size--) crc = CRC_BYTE((uint32_t)crc, (uint8_t)*data++);
    return ~(uint32_t)crc;
}

/* Reads the first run and those that follow it in its file, and returns their number. */
static int read_neighbours(Run *runs, Py_ssize_t count, bool check) {
    char skipped[GAP];
    struct iovec parts[2 * MOST_JOINED];
    uint64_t start = runs->offset, stop = start;
    int joined = 0;
    for (; joined < count && joined < MOST_JOINED; joined++) {
        Run *run = runs + joined;
        if (!run->data || run->descriptor != runs->descriptor || run->offset - stop > GAP) break;
        parts[2 * joined] = (struct iovec){skipped, run->offset - stop};
        parts[2 * joined + 1] = (struct iovec){run->data, run->length};
        stop = run->offset + run->length;
    }
    if (!joined) return 1;
    ssize_t size = preadv(runs->descriptor, parts + 1, 2 * joined - 1, (off_t)start);
    for (Run *run = runs; size >= 0 && (uint64_t)size == stop - start && run < runs + joined; run++)
        run->sound = !check || checksum(run->data, run->length) == run->crc;
    return joined;
}

/* Reads the runs that have the first one's path, and returns their number. */
static Py_ssize_t open_and_read(Run *runs, Py_ssize_t count, bool check) {
    int descriptor = open(runs->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); /* or a named pipe would block for ever */
    Py_ssize_t own = 0;
    while (own < count && runs[own].path == runs->path) runs[own++].descriptor = descriptor;
    if (descriptor < 0) return own;
    for (Py_ssize_t i = 0; i < own;) i += read_neighbours(runs + i, own - i, check);
    close(descriptor);
    return own;
}

static bool read_arguments(PyObject *read, Run *run) {
    PyObject *file;
    if (!PyTuple_Check(read)) return PyErr_SetString(PyExc_TypeError, "a read must be a tuple"), false;
    if (!PyArg_ParseTuple(read, "OKII", &file, &run->offset, &run->length, &run->crc)) return false;
    run->descriptor = -1;
    return PyBytes_Check(file) ? PyArg_Parse(file, "y", &run->path) : PyArg_Parse(file, "i", &run->descriptor);
}

static bool prepare(Run *runs, PyObject *reads, PyObject *values) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(values); i++) {
        Run *run = runs + i;
        if (!read_arguments(PyTuple_GET_ITEM(reads, i), run)) return false;
        bool wanted = run->length && run->length <= LONGEST;
        PyObject *value = wanted ? PyBytes_FromStringAndSize(NULL, run->length) : Py_NewRef(Py_None);
        if (!value) return false;
        PyList_SET_ITEM(values, i, value);
        run->data = wanted ? PyBytes_AS_STRING(value) : NULL;
    }
    return true;
}

static PyObject *read_many(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *reads, *values = NULL;
    int check;
    if (!PyArg_ParseTuple(args, "O!p", &PyTuple_Type, &reads, &check)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(reads);
    Run *runs = PyMem_Calloc(count + 1, sizeof *runs);
    if (!runs) PyErr_NoMemory();
    else if ((values = PyList_New(count)) && !prepare(runs, reads, values)) Py_CLEAR(values);
    if (values) {
        PyObject_GC_UnTrack(values); /* no other thread may find bytes that are still being filled */
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < count;)
            i += runs[i].path ? open_and_read(runs + i, count - i, check) : read_neighbours(runs + i, count - i, check);
        PyEval_RestoreThread(thread);
        PyObject_GC_Track(values);
        for (Py_ssize_t i = 0; i < count; i++)
            if (!runs[i].sound) PyList_SetItem(values, i, Py_NewRef(Py_None));
    }
    PyMem_Free(runs);
    return values;
}

static PyMethodDef methods[] = {{"read_many", read_many, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};
#endif

PyMODINIT_FUNC PyInit__native(void) {
#ifdef CRC_AVAILABLE
    past_stripe = 1u << 30; /* x, squared until it is x^(8 STRIPE) */
    for (int power = 1; power < 8 * STRIPE; power *= 2) past_stripe = multiply(past_stripe, past_stripe);
    if (CRC_AVAILABLE) return PyModule_Create(&definition);
#endif
    PyErr_SetString(PyExc_ImportError, "this CPU has no instruction for CRC-32C");
    return NULL;
}
