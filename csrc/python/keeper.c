#include "python/keeper.h"

#include "engine/keeper.h"
#include "python/arguments.h"
#include "python/errors.h"

static void release(void *keeper)
{
    mesh_keeper_free(keeper);
}

static PyObject *keeper_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    const char *python, *script, *input;
    uint64_t due_at;
    if (!PyArg_ParseTuple(arguments, "yyyO&", &python, &script, &input, to_deadline, &due_at))
        return NULL;
    struct mesh_error error;
    struct mesh_keeper *keeper = mesh_keeper_start(python, script, input, due_at, &error);
    return keeper ? mesh_python_own(type, keeper, release) : raise_error(&error);
}

/* These keep the GIL, so `close` cannot come in between. After it, they do nothing. */

static PyObject *keeper_expect_heartbeat(OwnerObject *self, PyObject *time)
{
    uint64_t due_at;
    if (!to_deadline(time, &due_at))
        return NULL;
    if (self->resource)
        mesh_keeper_expect_heartbeat(self->resource, due_at);
    Py_RETURN_NONE;
}

static PyObject *keeper_set_watch(OwnerObject *self, PyObject *arguments)
{
    int socket;
    if (!PyArg_ParseTuple(arguments, "i", &socket))
        return NULL;
    if (self->resource)
        mesh_keeper_set_watch(self->resource, socket);
    Py_RETURN_NONE;
}

static PyObject *keeper_fileno(OwnerObject *self, PyObject *unused)
{
    return PyLong_FromLong(self->resource ? mesh_keeper_probe(self->resource) : -1);
}

static PyObject *keeper_answer(OwnerObject *self, PyObject *unused)
{
    return PyLong_FromLong(self->resource ? mesh_keeper_answer(self->resource) : 0);
}

static PyObject *keeper_stop(OwnerObject *self, PyObject *unused)
{
    if (self->resource)
        mesh_keeper_stop(self->resource);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    MESH_METHOD("expect_heartbeat", keeper_expect_heartbeat, METH_O),
    MESH_METHOD("set_watch", keeper_set_watch, METH_VARARGS),
    MESH_METHOD("fileno", keeper_fileno, METH_NOARGS),
    MESH_METHOD("answer", keeper_answer, METH_NOARGS),
    MESH_METHOD("stop", keeper_stop, METH_NOARGS),
    MESH_METHOD("close", mesh_python_owner_close, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, keeper_new},
    {Py_tp_dealloc, mesh_python_owner_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec keeper_spec = {"meshrdma._core.Keeper", sizeof(OwnerObject), 0, Py_TPFLAGS_DEFAULT,
                           slots};
