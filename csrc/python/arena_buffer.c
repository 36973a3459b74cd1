#include "python/arena_buffer.h"

#include <sys/mman.h>

typedef struct {
    PyObject ob_base;
    void *bytes;
    Py_ssize_t length;
    PyObject *on_unmapped; /* called once this process has unmapped the pages */
} ArenaBufferObject;

static PyObject *arena_buffer_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    int fd;
    long long offset;
    Py_ssize_t length;
    PyObject *on_unmapped;
    if (!PyArg_ParseTuple(arguments, "iLnO", &fd, &offset, &length, &on_unmapped))
        return NULL;
    void *bytes = mmap(NULL, (size_t)length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    if (bytes == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    /* This is only a hint, and most systems ignore it for shared memory. */
    madvise(bytes, (size_t)length, MADV_HUGEPAGE);
    ArenaBufferObject *self = (ArenaBufferObject *)PyType_GenericAlloc(type, 0);
    if (!self) {
        munmap(bytes, (size_t)length);
        return NULL;
    }
    self->bytes = bytes;
    self->length = length;
    self->on_unmapped = Py_NewRef(on_unmapped);
    return (PyObject *)self;
}

static void arena_buffer_dealloc(ArenaBufferObject *self)
{
    PyObject *kind, *pending, *traceback;
    munmap(self->bytes, (size_t)self->length);
    PyErr_Fetch(&kind, &pending, &traceback);
    PyObject *result = PyObject_CallNoArgs(self->on_unmapped);
    if (!result)
        PyErr_WriteUnraisable(self->on_unmapped);
    Py_XDECREF(result);
    Py_DECREF(self->on_unmapped);
    PyErr_Restore(kind, pending, traceback);
    mesh_python_free(self);
}

static int arena_buffer_get_buffer(ArenaBufferObject *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, (PyObject *)self, self->bytes, self->length, 0, flags);
}

static PyType_Slot slots[] = {
    {Py_tp_new, arena_buffer_new},
    {Py_tp_dealloc, arena_buffer_dealloc},
    {Py_bf_getbuffer, arena_buffer_get_buffer},
    {0},
};

PyType_Spec arena_buffer_spec = {"meshrdma._core.ArenaBuffer", sizeof(ArenaBufferObject), 0,
                                 Py_TPFLAGS_DEFAULT, slots};
