#include "python/agent_base.h"

#include <structmember.h>

#include "python/docstrings.h"
#include "python/submit.h"

typedef struct {
    PyObject ob_base;
    PyObject *engine; /* null until the subclass sets `_engine` */
} AgentBaseObject;

/* Calls the subclass's method `name` with the same arguments. */
static PyObject *call_method(PyObject *self, const char *name, PyObject *const *arguments,
                             Py_ssize_t count, PyObject *keywords)
{
    PyObject *method = PyObject_GetAttrString(self, name);
    PyObject *positional = method ? PyTuple_New(count) : NULL;
    PyObject *named = positional ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; named && i < count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(arguments[i]));
    for (Py_ssize_t i = 0; named && keywords && i < Py_SIZE(keywords); i++)
        if (PyDict_SetItem(named, PyTuple_GetItem(keywords, i), arguments[count + i]))
            Py_CLEAR(named);
    PyObject *result = named ? PyObject_Call(method, positional, named) : NULL;
    Py_XDECREF(named);
    Py_XDECREF(positional);
    Py_XDECREF(method);
    return result;
}

/* The engine takes a call that has only plain assignments. Python handles every other. */
static PyObject *submit(AgentBaseObject *self, enum mesh_op op, PyObject *const *arguments,
                        Py_ssize_t count, PyObject *keywords)
{
    if (count == 2 && !keywords && self->engine && Py_IS_TYPE(self->engine, engine_type)) {
        PyObject *transfer =
            submit_assignments((EngineObject *)self->engine, op, arguments[0], arguments[1], NULL);
        if (transfer != Py_None)
            return transfer;
        Py_DECREF(transfer);
    }
    return call_method((PyObject *)self, op == MESH_READ ? "_read" : "_write", arguments, count,
                       keywords);
}

static PyObject *agent_read(AgentBaseObject *self, PyObject *const *arguments, Py_ssize_t count,
                            PyObject *keywords)
{
    return submit(self, MESH_READ, arguments, count, keywords);
}

static PyObject *agent_write(AgentBaseObject *self, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *keywords)
{
    return submit(self, MESH_WRITE, arguments, count, keywords);
}

/* A subclass that is written in Python has its own way to free an instance. */
static void agent_dealloc(AgentBaseObject *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    Py_CLEAR(self->engine);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static PyMemberDef members[] = {
    {"_engine", T_OBJECT_EX, offsetof(AgentBaseObject, engine), 0, NULL},
    {0},
};

static PyMethodDef methods[] = {
    MESH_METHOD("read", agent_read, METH_FASTCALL | METH_KEYWORDS, DOC_AGENT_READ),
    MESH_METHOD("write", agent_write, METH_FASTCALL | METH_KEYWORDS, DOC_AGENT_WRITE),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, agent_dealloc},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec agent_base_spec = {"meshrdma._core.AgentBase", sizeof(AgentBaseObject), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
