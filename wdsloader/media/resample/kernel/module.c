/* The Python module: chooses a path, and checks every size that the paths rely on.
   scaling.py is its one caller, and words the errors that users see. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "drawing.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Keeps byte counts within a row, and positions in `resized`, far from overflow. */
static const int64_t MAX_SIDE = 1 << 24, MAX_RESIZED = (int64_t)1 << 40;

enum { MAX_WINDOWS = 2 }; /* a field, and its patches */

static const char *const FILTERS[] = {"nearest", "box",     "bilinear",
                                      "bicubic", "lanczos", "bilinear_aliased"};
static const char *const TYPES[] = {"uint8", "float32", "float16", "bfloat16"};

/* The paths that this processor runs, fastest first. */
static const char *path_names[3];
static Path *path_functions[3];
static int path_count;

static void add_path(const char *name, Path *function)
{
    path_names[path_count] = name;
    path_functions[path_count++] = function;
}

static void find_paths(void)
{
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        add_path("avx512", run_avx512);
    if (__builtin_cpu_supports("avx2") && has_f16c)
        add_path("avx2", run_avx2);
#endif
    add_path("portable", run_portable);
}

/* This and the readers below return -1 with an exception set. */
static int refuse(const char *message)
{
    PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

static int find_name(const char *name, const char *const *names, int count)
{
    for (int i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return i;
    PyErr_Format(PyExc_ValueError, "the kernel has no path, filter or type '%s'", name);
    return -1;
}

static int is_side(Py_ssize_t length)
{
    return length >= 1 && length <= MAX_SIDE;
}

/* Whether the elements along `axis` lie `bytes` apart. A lone element may have any stride. */
static int has_step(const Py_buffer *view, int axis, Py_ssize_t bytes)
{
    return view->shape[axis] == 1 || view->strides[axis] == bytes;
}

/* `encoding` is (type, three centres then three scales, the table of each channel). */
static int read_encoding(PyObject *encoding, Job *job)
{
    const char *name, *affine, *table;
    Py_ssize_t affine_bytes, table_bytes;
    if (!PyArg_ParseTuple(encoding, "sy#y#", &name, &affine, &affine_bytes, &table, &table_bytes))
        return -1;
    int type = find_name(name, TYPES, COUNT(TYPES));
    if (type < 0)
        return -1;
    float numbers[6];
    if (affine_bytes != sizeof numbers || table_bytes != 3 * 256 * type_bytes(type))
        return refuse("an encoding needs 6 floats and a table of 3 by 256 values");
    memcpy(numbers, affine, sizeof numbers);
    for (int c = 0; c < 3; c++) {
        const uint8_t *values = (const uint8_t *)table + c * table_bytes / 3;
        job->encodings[c] = (Encoding){type, numbers[c], numbers[3 + c], values};
    }
    return 0;
}

static int read_out(PyObject *array, Py_buffer *view, Job *job)
{
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES | PyBUF_WRITABLE) < 0)
        return -1;
    if (view->ndim != 3 || (view->shape[0] != 1 && view->shape[0] != 3) ||
        !is_side(view->shape[1]) || !is_side(view->shape[2]))
        return refuse("out must be (1 or 3, h, w), with sides from 1 to 16,777,216");
    if (view->itemsize != type_bytes(job->encodings[0].type) || !has_step(view, 2, view->itemsize))
        return refuse("out must have the format's type and a contiguous last axis");
    job->out = view->buf;
    job->channel_stride = view->strides[0];
    job->row_stride = view->strides[1];
    job->channels = (int)view->shape[0];
    job->height = (int)view->shape[1];
    job->width = (int)view->shape[2];
    return 0;
}

static int check_window(const Axis *axis)
{
    if (axis->resized < 1 || axis->resized > MAX_RESIZED || axis->start < 0 ||
        axis->start > axis->resized - axis->count)
        return refuse("the window must lie within the resized picture, whose sides are up to 2**40");
    return 0;
}

/* Written so that NaN fails. */
static int check_box(const Axis *axis, int size)
{
    double end = axis->origin + axis->extent;
    if (!(axis->extent > 0 && axis->origin >= -size && end <= 2.0 * size))
        return refuse("a box must have a size, and reach past its plane by at most the plane's side");
    return 0;
}

/* `source` is (array, extent, origin). The plane's axes already hold the window. */
static int read_plane(PyObject *source, Py_buffer *view, Plane *plane)
{
    PyObject *array;
    if (!PyArg_ParseTuple(source, "O(dd)(dd)", &array, &plane->rows.extent, &plane->columns.extent,
                          &plane->rows.origin, &plane->columns.origin) ||
        PyObject_GetBuffer(array, view, PyBUF_STRIDES) < 0)
        return -1;
    Py_ssize_t channels = view->ndim == 2 ? 1 : view->ndim == 3 ? view->shape[2] : 0;
    if (view->itemsize != 1 || (channels != 1 && channels != 3) || !is_side(view->shape[0]) ||
        !is_side(view->shape[1]))
        return refuse("a plane must be uint8 (H, W) or (H, W, 3), with sides from 1 to 16,777,216");
    if (!has_step(view, 1, channels) || (channels > 1 && !has_step(view, 2, 1)))
        return refuse("each row of a plane must be contiguous");
    plane->data = view->buf;
    plane->stride = view->strides[0];
    plane->channels = (int)channels;
    plane->rows.size = (int)view->shape[0];
    plane->columns.size = (int)view->shape[1];
    if (check_box(&plane->rows, plane->rows.size) < 0)
        return -1;
    return check_box(&plane->columns, plane->columns.size);
}

static int read_planes(PyObject *sources, Py_buffer views[3], Axis rows, Axis columns, Job *job)
{
    Py_ssize_t count = PyTuple_Size(sources);
    if (count != 1 && count != 3)
        return refuse("there must be 1 or 3 planes");
    job->plane_count = (int)count;
    for (int p = 0; p < count; p++) {
        job->planes[p] = (Plane){.rows = rows, .columns = columns};
        if (read_plane(PyTuple_GetItem(sources, p), &views[p], &job->planes[p]) < 0)
            return -1;
        job->source_channels += job->planes[p].channels;
    }
    return job->source_channels > 3 ? refuse("the planes must hold 1 or 3 channels in all") : 0;
}

static int read_mix(const char *mix, Py_ssize_t bytes, Job *job)
{
    job->mixes = bytes > 0;
    if (!job->mixes)
        return job->source_channels > job->channels ? refuse("3 channels into 1 need a mix") : 0;
    if (job->source_channels != 3 || (size_t)bytes != job->channels * sizeof(Mix))
        return refuse("a mix needs 3 source channels, and a row for each output channel");
    memcpy(job->mix, mix, bytes);
    return 0;
}

/* `source` is (out, resized, offset, filter, flip, mix, encoding), and for a part of a file also
   its (extent, origin). `mix` is left to be read. */
static int read_window(PyObject *source, Py_buffer *view, Window *window, const char **mix,
                       Py_ssize_t *mix_bytes)
{
    const char *filter_name;
    PyObject *out, *encoding;
    long long height, width, top, left;
    Job *job = &window->job;
    Axis *rows = &window->rows, *columns = &window->columns;
    if (!PyTuple_Check(source))
        return refuse("a window must be a tuple");
    if (!PyArg_ParseTuple(source, "O(LL)(LL)spy#O!|(dd)(dd)", &out, &height, &width, &top, &left,
                          &filter_name, &job->flip, mix, mix_bytes, &PyTuple_Type, &encoding,
                          &rows->extent, &columns->extent, &rows->origin, &columns->origin))
        return -1;
    int filter = find_name(filter_name, FILTERS, COUNT(FILTERS));
    if (filter < 0 || read_encoding(encoding, job) < 0 || read_out(out, view, job) < 0)
        return -1;
    rows->resized = height, rows->start = top, rows->count = job->height;
    columns->resized = width, columns->start = left, columns->count = job->width;
    rows->filter = columns->filter = filter;
    return check_window(rows) < 0 ? -1 : check_window(columns);
}

static Path *find_path(const char *name)
{
    int found = find_name(name, path_names, path_count);
    return found < 0 ? NULL : path_functions[found];
}

static int run(Path *path, const Job *job)
{
    int status = -1;
    Workspace *workspace = workspace_take();
    if (workspace) {
        Py_BEGIN_ALLOW_THREADS
        status = run_timed(path, job, workspace);
        Py_END_ALLOW_THREADS
        workspace_give_back(workspace);
    }
    if (status < 0)
        PyErr_NoMemory();
    return status;
}

/* `args` is the path and the planes, and then the parts of a window. */
static PyObject *resample(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path_name, *mix;
    PyObject *planes, *part;
    Py_ssize_t mix_bytes;
    Window window = {0};
    if (!PyArg_ParseTuple(args, "sO!OOOOOOO", &path_name, &PyTuple_Type, &planes, &part, &part,
                          &part, &part, &part, &part, &part))
        return NULL;
    Path *path = find_path(path_name);
    PyObject *source = path ? PyTuple_GetSlice(args, 2, 9) : NULL;
    if (!source)
        return NULL;
    Py_buffer views[4] = {{0}}; /* out, then the planes */
    int failed = read_window(source, views, &window, &mix, &mix_bytes) < 0 ||
                 read_planes(planes, views + 1, window.rows, window.columns, &window.job) < 0 ||
                 read_mix(mix, mix_bytes, &window.job) < 0 || run(path, &window.job) < 0;
    for (int i = 0; i < COUNT(views); i++)
        PyBuffer_Release(&views[i]);
    Py_DECREF(source);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* The decoder may give Y, Cb and Cr only if every window has a mix for them. */
static int read_windows(PyObject *sources, Py_buffer *views, Window *windows, Decoding *file)
{
    Py_ssize_t count = PyTuple_Size(sources), mix_bytes;
    if (count < 1 || count > MAX_WINDOWS)
        return refuse("there must be 1 or 2 windows");
    if (file->height < 1 || file->height > 65535 || file->width < 1 || file->width > 65535 ||
        file->reduction < 1 || 8 % file->reduction != 0)
        return refuse("a file's sides are from 1 to 65,535, and its reduction is 1, 2, 4 or 8");
    file->takes_ycbcr = 1;
    for (int i = 0; i < count; i++) {
        const char *mix;
        Job *job = &windows[i].job;
        windows[i].rows.extent = file->height, windows[i].columns.extent = file->width;
        if (read_window(PyTuple_GetItem(sources, i), views + i, windows + i, &mix, &mix_bytes) < 0 ||
            check_box(&windows[i].rows, file->height) < 0 ||
            check_box(&windows[i].columns, file->width) < 0)
            return -1;
        if (job->channels != 3 || (mix_bytes != 0 && mix_bytes != sizeof job->mix))
            return refuse("a file is drawn into 3 channels, and a mix has a row for each");
        memcpy(job->mix, mix, mix_bytes);
        file->takes_ycbcr &= mix_bytes != 0;
    }
    return (int)count;
}

typedef struct {
    Py_buffer views[1 + MAX_WINDOWS]; /* the file, then each out */
    Window windows[MAX_WINDOWS];
    Decoding file;
    int count, is_drawn;
} Drawing;

/* `source` is (data, size, reduction, windows). */
static int read_drawing(PyObject *source, Drawing *drawing)
{
    PyObject *windows;
    Decoding *file = &drawing->file;
    if (!PyTuple_Check(source))
        return refuse("a file must be a tuple");
    if (!PyArg_ParseTuple(source, "y*(ii)iO!", drawing->views, &file->height, &file->width,
                          &file->reduction, &PyTuple_Type, &windows))
        return -1;
    file->data = drawing->views[0].buf, file->bytes = drawing->views[0].len;
    return drawing->count = read_windows(windows, drawing->views + 1, drawing->windows, file);
}

/* All in one release of the GIL. Gives a list that says of each whether it was drawn. */
static PyObject *draw_all(Path *path, Decoder *decoder, Drawing *drawings, Py_ssize_t count)
{
    int status = 0;
    Workspace *workspace = workspace_take();
    if (!workspace)
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    for (Drawing *one = drawings; one < drawings + count && status >= 0; one++)
        one->is_drawn = status = draw(path, decoder, &one->file, one->windows, one->count, workspace);
    Py_END_ALLOW_THREADS
    workspace_give_back(workspace);
    PyObject *answers = status < 0 ? PyErr_NoMemory() : PyList_New(count);
    for (Py_ssize_t i = 0; answers && i < count; i++)
        PyList_SetItem(answers, i, PyBool_FromLong(drawings[i].is_drawn));
    return answers;
}

static PyObject *draw_files(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path_name;
    PyObject *capsule, *files;
    if (!PyArg_ParseTuple(args, "sOO!", &path_name, &capsule, &PyTuple_Type, &files))
        return NULL;
    Path *path = find_path(path_name);
    Decoder *decoder = path ? (Decoder *)PyCapsule_GetPointer(capsule, DECODER_CAPSULE) : NULL;
    if (!decoder)
        return NULL;
    Py_ssize_t count = PyTuple_Size(files), ready = 0;
    Drawing *drawings = PyMem_Calloc(count, sizeof *drawings);
    if (!drawings)
        return PyErr_NoMemory();
    while (ready < count && read_drawing(PyTuple_GetItem(files, ready), drawings + ready) >= 0)
        ready++;
    PyObject *answers = ready == count ? draw_all(path, decoder, drawings, count) : NULL;
    for (Drawing *one = drawings; one < drawings + count; one++)
        for (int i = 0; i < COUNT(one->views); i++)
            PyBuffer_Release(&one->views[i]);
    PyMem_Free(drawings);
    return answers;
}

static PyObject *paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *names = PyTuple_New(path_count);
    for (int i = 0; names && i < path_count; i++) {
        PyObject *name = PyUnicode_FromString(path_names[i]);
        if (!name || PyTuple_SetItem(names, i, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *seconds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyFloat_FromDouble(collect_seconds());
}

static PyMethodDef methods[] = {
    {"collect_seconds", seconds, METH_NOARGS, "The CPU time of resampling since the last call."},
    {"paths", paths, METH_NOARGS, "The paths that this processor runs, fastest first."},
    {"resample", resample, METH_VARARGS, "Scale planes into a window of an output array."},
    {"draw_files", draw_files, METH_VARARGS, "Decode files into windows. False for each declined."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void)
{
    if (path_count == 0)
        find_paths();
    return PyModule_Create(&definition);
}
