/* The kernel's Python face; _native.pyi describes it. Every size is checked here, before the GIL is released. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

#define WORKSPACE_NAME "oxe_loader.images.Workspace"
#define LARGEST_KEPT_BUFFER (32 << 20) /* holds a 4K frame */

enum { BLANK = -2, REPEAT = -1, RGB = 0 }; /* a job's layout; 1 to 4 are PNG lines with that many channels */

typedef struct {
    Py_ssize_t place;
    int layout, source_height, source_width, top, left, height, width;
    Py_buffer source;
    bool has_parameters, flip;
    float parameters[PARAMETER_COUNT];
} Job;

typedef struct {
    uint8_t *data;
    Py_ssize_t count;
    int height, width, planar;
} Outputs;

static const Kernel *kernels[3];
static int kernel_count;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool is_side(Py_ssize_t length) { return length >= 1 && length <= MAX_SIDE; }

static int to_kernel(PyObject *name, const Kernel **kernel) {
    for (int i = 0; i < kernel_count && PyUnicode_Check(name); i++)
        if (!PyUnicode_CompareWithASCIIString(name, kernels[i]->name)) return *kernel = kernels[i], 1;
    return refuse("this CPU has no such kernel");
}

static int to_workspace(PyObject *capsule, Workspace **space) {
    return (*space = PyCapsule_GetPointer(capsule, WORKSPACE_NAME)) != NULL;
}

static void free_workspace(PyObject *capsule) {
    Workspace *space = PyCapsule_GetPointer(capsule, WORKSPACE_NAME);
    clear_workspace(space);
    free(space);
}

static PyObject *new_workspace(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    Workspace *space = calloc(1, sizeof *space);
    PyObject *capsule = space ? PyCapsule_New(space, WORKSPACE_NAME, free_workspace) : PyErr_NoMemory();
    if (!capsule) free(space);
    return capsule;
}

static PyObject *kernel_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    PyObject *names = PyTuple_New(kernel_count);
    for (int i = 0; names && i < kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(kernels[i]->name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *probe(PyObject *Py_UNUSED(module), PyObject *picture) {
    Header header = {0};
    Py_buffer data;
    if (PyObject_GetBuffer(picture, &data, PyBUF_ND)) {
        PyErr_Clear();
    } else {
        if (data.ndim == 1 && data.itemsize == 1) header = read_header(data.buf, data.len);
        PyBuffer_Release(&data);
    }
    return Py_BuildValue("iiiii", header.format, header.height, header.width, header.channels, header.bits);
}

static PyObject *png_data(PyObject *Py_UNUSED(module), PyObject *picture) {
    Py_buffer data;
    if (PyObject_GetBuffer(picture, &data, PyBUF_SIMPLE)) return NULL;
    size_t size = join_png_data(data.buf, data.len, NULL, 0);
    PyObject *joined = PyBytes_FromStringAndSize(NULL, size);
    if (joined && size) join_png_data(data.buf, data.len, (uint8_t *)PyBytes_AS_STRING(joined), size);
    PyBuffer_Release(&data);
    return joined;
}

static bool holds_picture(const Py_buffer *data, int height, int width, int layout) {
    if (!is_side(height) || !is_side(width) || layout < RGB || layout > 4) return refuse("impossible picture size");
    int64_t line = layout == RGB ? (int64_t)width * 3 : (int64_t)width * layout + 1;
    return data->len == line * height || refuse("the data does not match the picture's size");
}

static PyObject *unfilter(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernel *kernel;
    Workspace *space;
    Py_buffer lines;
    int height, width, pixel_bytes;
    if (!PyArg_ParseTuple(args, "O&O&y*iii", to_kernel, &kernel, to_workspace, &space, &lines, &height, &width,
                          &pixel_bytes))
        return NULL;
    PyObject *result = NULL;
    if (holds_picture(&lines, height, width, pixel_bytes ? pixel_bytes : -1))
        result = PyByteArray_FromStringAndSize(NULL, lines.len - height);
    if (result) {
        char *out = PyByteArray_AS_STRING(result);
        size_t row = (size_t)width * pixel_bytes;
        PyThreadState *thread = PyEval_SaveThread();
        Pixels pixels = kernel->unfilter(space, lines.buf, height, width, pixel_bytes);
        for (int y = 0; pixels.data && y < height; y++) memcpy(out + y * row, pixels.data + y * pixels.stride, row);
        bool done = pixels.data;
        trim_workspace(space, LARGEST_KEPT_BUFFER);
        PyEval_RestoreThread(thread);
        if (!done) Py_SETREF(result, PyErr_NoMemory());
    }
    PyBuffer_Release(&lines);
    return result;
}

static bool run_job(const Kernel *kernel, Workspace *space, const Job *job, Outputs outs) {
    size_t plane = (size_t)outs.height * outs.width, step = outs.planar ? 1 : 3, stride = outs.width * step;
    uint8_t *out = outs.data + job->place * 3 * plane;
    if (job->layout == REPEAT) return memcpy(out, out - 3 * plane, 3 * plane);
    if (job->layout == BLANK) return memset(out, 0, 3 * plane);
    if (job->height < outs.height || job->width < outs.width) memset(out, 0, 3 * plane);
    Pixels source = {job->source.buf, job->source_height, job->source_width, (size_t)job->source_width * 3};
    if (job->layout != RGB) {
        source = kernel->unfilter(space, source.data, source.height, source.width, job->layout);
        source = as_rgb(space, source, job->layout);
    }
    Target target = {out + job->top * stride + job->left * step, job->height, job->width, stride, outs.planar ? plane : 0};
    return source.data && kernel->render(space, source, target, job->has_parameters ? job->parameters : NULL, job->flip);
}

static bool read_parameters(Job *job, const Py_buffer *rows) {
    static const float lowest[] = {0, 0, 0, 0, -1, 0, 0, -0.5f}, highest[] = {1, 1, 1, 1, 1, 4, 4, 0.5f};
    memcpy(job->parameters, (const char *)rows->buf + job->place * sizeof job->parameters, sizeof job->parameters);
    for (int i = 0; i < PARAMETER_COUNT; i++)
        if (!(job->parameters[i] >= lowest[i] && job->parameters[i] <= highest[i]))
            return refuse("parameters are out of range");
    return job->has_parameters = true;
}

static bool read_job(PyObject *fields, Outputs outs, const Py_buffer *parameters, const Py_buffer *flips, Job *job) {
    PyObject *source;
    if (!PyTuple_Check(fields)) return refuse("a job must be a tuple");
    if (!PyArg_ParseTuple(fields, "niOii(iiii)", &job->place, &job->layout, &source, &job->source_height,
                          &job->source_width, &job->top, &job->left, &job->height, &job->width))
        return false;
    if (job->place < (job->layout == REPEAT) || job->place >= outs.count) return refuse("no such place");
    if (job->layout == REPEAT || job->layout == BLANK) return true;
    if (!is_side(job->height) || !is_side(job->width) || job->top < 0 || job->left < 0 ||
        job->top > outs.height - job->height || job->left > outs.width - job->width)
        return refuse("the picture does not fit its place");
    job->flip = flips->buf && ((const char *)flips->buf)[job->place];
    return !PyObject_GetBuffer(source, &job->source, PyBUF_SIMPLE) &&
           holds_picture(&job->source, job->source_height, job->source_width, job->layout) &&
           (!parameters->buf || read_parameters(job, parameters));
}

static bool read_outputs(const Py_buffer *view, Outputs *outs) {
    int planar = outs->planar;
    if (view->ndim != 4 || view->itemsize != 1 || view->shape[planar ? 1 : 3] != 3 ||
        !is_side(view->shape[1 + planar]) || !is_side(view->shape[2 + planar]))
        return refuse("outs has the wrong shape");
    *outs = (Outputs){view->buf, view->shape[0], (int)view->shape[1 + planar], (int)view->shape[2 + planar], planar};
    return true;
}

static bool read_rows(PyObject *array, Py_ssize_t count, Py_ssize_t row_size, Py_buffer *view) {
    if (array == Py_None) return true;
    return !PyObject_GetBuffer(array, view, PyBUF_SIMPLE) &&
           (view->len == count * row_size || refuse("parameters and flip need one row for each picture"));
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernel *kernel;
    Workspace *space;
    PyObject *list, *out_array, *parameter_array, *flip_array;
    Outputs outs;
    if (!PyArg_ParseTuple(args, "O&O&O!OpOO", to_kernel, &kernel, to_workspace, &space, &PyList_Type, &list, &out_array,
                          &outs.planar, &parameter_array, &flip_array))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(list);
    Job *jobs = PyMem_Calloc(count + 1, sizeof *jobs);
    if (!jobs) return PyErr_NoMemory();
    Py_buffer view = {0}, parameters = {0}, flips = {0};
    bool good = !PyObject_GetBuffer(out_array, &view, PyBUF_CONTIG) && read_outputs(&view, &outs) &&
                read_rows(parameter_array, outs.count, sizeof jobs->parameters, &parameters) &&
                read_rows(flip_array, outs.count, 1, &flips);
    for (Py_ssize_t i = 0; good && i < count; i++) {
        PyObject *fields = PyList_GetItem(list, i);
        good = fields && read_job(fields, outs, &parameters, &flips, &jobs[i]);
    }
    if (good) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t i = 0; good && i < count; i++) good = run_job(kernel, space, &jobs[i], outs);
        trim_workspace(space, LARGEST_KEPT_BUFFER);
        PyEval_RestoreThread(thread);
        if (!good) PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(&jobs[i].source);
    PyMem_Free(jobs);
    PyBuffer_Release(&view);
    PyBuffer_Release(&parameters);
    PyBuffer_Release(&flips);
    return good ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"kernel_names", kernel_names, METH_NOARGS, NULL},
    {"new_workspace", new_workspace, METH_NOARGS, NULL},
    {"probe", probe, METH_O, NULL},
    {"png_data", png_data, METH_O, NULL},
    {"unfilter", unfilter, METH_VARARGS, NULL},
    {"render", render, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    kernel_count = usable_kernels(kernels);
    return PyModule_Create(&definition);
}
