/* The kernel's Python face; _native.pyi describes it. Every size is checked here, before the GIL is released. */
#include "batch.h"

#define WORKSPACE_NAME "oxe_loader.images.Workspace"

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

static PyObject *png_data(PyObject *Py_UNUSED(module), PyObject *image) {
    Py_buffer data;
    if (PyObject_GetBuffer(image, &data, PyBUF_SIMPLE)) return NULL;
    bool is_plain = read_header(data.buf, data.len).format == FORMAT_PNG;
    size_t size = is_plain ? join_png_data(data.buf, data.len, NULL, 0) : 0;
    PyObject *joined = PyBytes_FromStringAndSize(NULL, size);
    if (joined && size) join_png_data(data.buf, data.len, (uint8_t *)PyBytes_AS_STRING(joined), size);
    PyBuffer_Release(&data);
    return joined;
}

static bool holds_lines(const Py_buffer *lines, int height, int width, int pixel_bytes) {
    if (!is_side(height) || !is_side(width) || pixel_bytes < 1 || pixel_bytes > 4) return refuse("impossible size");
    return lines->len == ((int64_t)width * pixel_bytes + 1) * height || refuse("the lines do not match the size");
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
    if (holds_lines(&lines, height, width, pixel_bytes))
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

static bool read_table(PyObject *array, Py_buffer *view, Table *table) {
    *table = (Table){NULL, 1};
    if (array == Py_None) return true;
    if (PyObject_GetBuffer(array, view, PyBUF_SIMPLE)) return false;
    *table = (Table){view->buf, view->len / (3 * 256)};
    return view->len == 3 * 256 * 2 || view->len == 3 * 256 * 4 || refuse("the table has the wrong size");
}

static PyObject *look_up_images(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernel *kernel;
    Py_buffer entries, images, outs;
    Py_ssize_t pixels, item_size;
    int from_planes, to_planes;
    if (!PyArg_ParseTuple(args, "O&y*ny*w*npp", to_kernel, &kernel, &entries, &item_size, &images, &outs, &pixels,
                          &from_planes, &to_planes))
        return NULL;
    Py_ssize_t tables = item_size == 2 || item_size == 4 ? entries.len / (3 * 256 * item_size) : 0;
    bool good = (tables && pixels > 0 && pixels <= images.len && images.len % (3 * pixels) == 0 &&
                 outs.len % (item_size * tables) == 0 && outs.len / (item_size * tables) == images.len) ||
                refuse("the table, the images and the outs do not match");
    PyThreadState *thread = PyEval_SaveThread();
    char *out = outs.buf;
    for (Py_ssize_t at = 0; good && at < images.len; at += 3 * pixels)
        for (Py_ssize_t t = 0; t < tables; t++, out += 3 * pixels * item_size) {
            Table table = {(uint8_t *)entries.buf + t * 3 * 256 * item_size, item_size};
            look_up(kernel, table, (uint8_t *)images.buf + at, out, pixels, from_planes, to_planes);
        }
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&entries);
    PyBuffer_Release(&images);
    PyBuffer_Release(&outs);
    return good ? Py_NewRef(Py_None) : NULL;
}

static bool fit_patches(const Py_buffer *entries, const Py_buffer *images, const Py_buffer *outs, const int sizes[3]) {
    bool good = entries->len == 3 * 256 * 4 && images->ndim == 4 && images->itemsize == 1 && images->shape[1] == 3;
    for (int i = 0; i < 3; i++) good = good && is_side(sizes[i]);
    for (int axis = 2; axis < 4; axis++)
        good = good && is_side(images->shape[axis]) && images->shape[axis] % ((int64_t)sizes[0] * sizes[1]) == 0;
    return (good && outs->len % (4 * sizes[2]) == 0 && outs->len / (4 * sizes[2]) == images->len) ||
           refuse("the table, the images, the patches and the outs do not match");
}

static PyObject *look_up_in_patches(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernel *kernel;
    Workspace *space;
    PyObject *image_array, *result = NULL;
    Py_buffer entries, images = {0}, outs;
    int sizes[3];
    if (!PyArg_ParseTuple(args, "O&O&y*Ow*iii", to_kernel, &kernel, to_workspace, &space, &entries, &image_array, &outs,
                          sizes, sizes + 1, sizes + 2))
        return NULL;
    if (!PyObject_GetBuffer(image_array, &images, PyBUF_ND) && fit_patches(&entries, &images, &outs, sizes)) {
        Patches shape = {images.shape[2], images.shape[3], sizes[0], sizes[1], sizes[2]};
        uint8_t *band = reserve(&space->levels, 3 * 4 * shape.patch * shape.merge * shape.width);
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t at = 0; band && at < images.len; at += 3 * shape.height * shape.width)
            look_up_patches(kernel, (Table){entries.buf, 4}, (uint8_t *)images.buf + at, shape, band,
                            (uint8_t *)outs.buf + at * 4 * shape.frames);
        PyEval_RestoreThread(thread);
        result = band ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    PyBuffer_Release(&entries);
    PyBuffer_Release(&images);
    PyBuffer_Release(&outs);
    return result;
}

static bool read_plane(PyObject *array, Py_buffer *view, Pixels *plane) {
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES)) return false;
    if (view->ndim != 2 || view->itemsize != 1 || !is_side(view->shape[0]) || !is_side(view->shape[1]) ||
        view->strides[1] != 1 || view->strides[0] < view->shape[1])
        return refuse("a plane must be rows of bytes");
    *plane = (Pixels){view->buf, (int)view->shape[0], (int)view->shape[1], view->strides[0]};
    return true;
}

static bool read_frame(PyObject *const arrays[3], Py_buffer views[3], Pixels planes[3]) {
    for (int p = 0; p < 3; p++) {
        if (!read_plane(arrays[p], &views[p], &planes[p])) return false;
        if (p && (2 * planes[p].height != planes->height || 2 * planes[p].width != planes->width))
            return refuse("chroma must have half the height and width of luma");
    }
    return true;
}

static PyObject *resize_planes(PyObject *Py_UNUSED(module), PyObject *args) {
    const Kernel *kernel;
    Workspace *space;
    PyObject *arrays[3], *out_array, *result = NULL;
    Frame frame;
    Matrix *m = &frame.matrix;
    int cosited[2];
    if (!PyArg_ParseTuple(args, "O&O&OOO(iiiiii)(pp)O", to_kernel, &kernel, to_workspace, &space, arrays, arrays + 1,
                          arrays + 2, &m->black, &m->luma, &m->red_v, &m->green_u, &m->green_v, &m->blue_u, cosited,
                          cosited + 1, &out_array))
        return NULL;
    frame.chroma_down = cosited[0] ? COSITED : CENTRED, frame.chroma_across = cosited[1] ? COSITED : CENTRED;
    Py_buffer views[3] = {{0}}, out = {0};
    if (read_frame(arrays, views, frame.planes) && !PyObject_GetBuffer(out_array, &out, PyBUF_CONTIG) &&
        ((out.ndim == 3 && out.itemsize == 1 && is_side(out.shape[0]) && is_side(out.shape[1]) && out.shape[2] == 3 &&
          m->black >= 0 && m->black <= 255) ||
         refuse("out has the wrong shape, or black is no level"))) {
        Target target = {out.buf, (int)out.shape[0], (int)out.shape[1], 3 * out.shape[1], 0};
        PyThreadState *thread = PyEval_SaveThread();
        bool done = kernel->resize_planes(space, &frame, target);
        trim_workspace(space, LARGEST_KEPT_BUFFER);
        PyEval_RestoreThread(thread);
        result = done ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    for (int p = 0; p < 3; p++) PyBuffer_Release(&views[p]);
    PyBuffer_Release(&out);
    return result;
}

static bool read_outs(PyObject *array, Py_ssize_t count, Py_buffer *view, Batch *batch) {
    if (PyObject_GetBuffer(array, view, PyBUF_CONTIG)) return false;
    int planar = batch->planar;
    if (view->ndim != 4 || (size_t)view->itemsize != batch->table.item_size || view->shape[0] != count ||
        view->shape[planar ? 1 : 3] != 3 || !is_side(view->shape[1 + planar]) || !is_side(view->shape[2 + planar]))
        return refuse("outs has the wrong shape");
    batch->outs = view->buf, batch->height = (int)view->shape[1 + planar], batch->width = (int)view->shape[2 + planar];
    return true;
}

static bool read_rows(PyObject *array, Py_ssize_t size, Py_buffer *view) {
    if (array == Py_None) return true;
    return !PyObject_GetBuffer(array, view, PyBUF_SIMPLE) &&
           (view->len == size || refuse("parameters and flip need one row for each image"));
}

static bool are_in_range(const Py_buffer *parameters) {
    static const float lowest[] = {0, 0, 0, 0, -1, 0, 0, -0.5f}, highest[] = {1, 1, 1, 1, 1, 4, 4, 0.5f};
    for (size_t i = 0; i < parameters->len / sizeof(float); i++) {
        float value;
        memcpy(&value, (const char *)parameters->buf + i * sizeof value, sizeof value);
        if (!(value >= lowest[i % PARAMETER_COUNT] && value <= highest[i % PARAMETER_COUNT]))
            return refuse("parameters are out of range");
    }
    return true;
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *args) {
    Batch batch;
    PyObject *images, *out_array, *parameter_array, *flip_array, *table_array, *left = NULL;
    if (!PyArg_ParseTuple(args, "O&O&(OO)O!OOOO(ppppL)", to_kernel, &batch.kernel, to_workspace, &batch.space,
                          &batch.decode_jpeg, &batch.new_inflater, &PyTuple_Type, &images, &out_array,
                          &parameter_array, &flip_array, &table_array, &batch.planar, &batch.letterbox,
                          &batch.exact_size, &batch.scaled_decode, &batch.max_pixels))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(images);
    Py_buffer outs = {0}, parameters = {0}, flips = {0}, entries = {0};
    if (read_table(table_array, &entries, &batch.table) && read_outs(out_array, count, &outs, &batch) &&
        read_rows(flip_array, count, &flips) &&
        read_rows(parameter_array, count * PARAMETER_COUNT * sizeof(float), &parameters) && are_in_range(&parameters)) {
        batch.parameters = parameters.buf, batch.flips = flips.buf;
        left = render_batch(&batch, images);
    }
    PyBuffer_Release(&outs);
    PyBuffer_Release(&parameters);
    PyBuffer_Release(&flips);
    PyBuffer_Release(&entries);
    return left;
}

static PyMethodDef methods[] = {
    {"kernel_names", kernel_names, METH_NOARGS, NULL},
    {"new_workspace", new_workspace, METH_NOARGS, NULL},
    {"png_data", png_data, METH_O, NULL},
    {"unfilter", unfilter, METH_VARARGS, NULL},
    {"look_up", look_up_images, METH_VARARGS, NULL},
    {"look_up_patches", look_up_in_patches, METH_VARARGS, NULL},
    {"resize_planes", resize_planes, METH_VARARGS, NULL},
    {"render", render, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    kernel_count = usable_kernels(kernels);
    return PyModule_Create(&definition);
}
