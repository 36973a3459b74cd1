/* Keeps a tensor's bytes alive and in place. It is in C so that no signal handler, finalizer or
 * other thread can come between its steps. meshrdma/_memory/holds.py makes these. */
#include "python/objects.h"

typedef struct {
    PyObject ob_base;
    PyObject *keeper; /* null once released */
    bool *resizable;  /* in a torch storage that `keeper` keeps, or null */
    unsigned fork_depth;
} HoldObject;

/* By the address of a `resizable` flag: twice the number of holds, plus its value before them. */
static struct mr_map counts;

static uintptr_t add_to_count(bool *resizable, int change)
{
    uintptr_t count = (uintptr_t)mr_map_remove(&counts, (uintptr_t)resizable);
    count = (count ? count : *resizable) + 2 * (uintptr_t)change;
    if (count > 1)
        mr_map_add(&counts, (uintptr_t)resizable, (void *)count);
    return count;
}

static PyObject *new_hold(PyObject *keeper, bool *resizable)
{
    Py_INCREF(keeper); /* first, since allocating may run a finalizer */
    HoldObject *self = PyObject_GC_New(HoldObject, hold_type);
    if (!self) {
        Py_DECREF(keeper);
        return NULL;
    }
    *self = (HoldObject){self->ob_base, keeper, resizable, mr_fork_depth};
    if (resizable) {
        add_to_count(resizable, 1);
        *resizable = false;
    }
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

/* (keeper, the address of the flag or 0) */
static PyObject *hold(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    bool *resizable = count == 2 ? PyLong_AsVoidPtr(arguments[1]) : NULL;
    if (count != 2 || (!resizable && PyErr_Occurred()))
        return PyErr_Format(PyExc_TypeError, "expected a keeper and an address");
    return new_hold(arguments[0], resizable);
}

static PyObject *hold_copy(HoldObject *self, PyObject *unused)
{
    return new_hold(self->keeper ? self->keeper : Py_None, self->resizable);
}

static int hold_clear(HoldObject *self)
{
    if (self->resizable && self->fork_depth == mr_fork_depth)
        *self->resizable = add_to_count(self->resizable, -1) == 1;
    self->resizable = NULL;
    Py_CLEAR(self->keeper);
    return 0;
}

static int hold_traverse(HoldObject *self, visitproc visit, void *arg)
{
    Py_VISIT(self->keeper);
    return 0;
}

static PyObject *hold_release(HoldObject *self, PyObject *unused)
{
    hold_clear(self);
    Py_RETURN_NONE;
}

static void hold_dealloc(HoldObject *self)
{
    PyObject_GC_UnTrack(self);
    hold_clear(self);
    PyObject_GC_Del(self);
    Py_DECREF((PyObject *)hold_type);
}

static PyObject *is_held(PyObject *module, PyObject *address)
{
    void *flag = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(mr_map_get(&counts, (uintptr_t)flag) != NULL);
}

/* For a forked child, whose copies no transfer uses. */
static PyObject *forget_holds(PyObject *module, PyObject *unused)
{
    for (size_t i = 0; i < counts.capacity; i++)
        if (counts.slots[i].value)
            *(bool *)(uintptr_t)counts.slots[i].key = (uintptr_t)counts.slots[i].value & 1;
    mr_map_clear(&counts);
    Py_RETURN_NONE;
}

bool add_hold_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"hold", MR_METHOD(hold), METH_FASTCALL, NULL},
        {"is_held", is_held, METH_O, NULL},
        {"forget_holds", forget_holds, METH_NOARGS, NULL},
        {0},
    };
    return !PyModule_AddFunctions(module, functions);
}

static PyMethodDef methods[] = {
    {"copy", MR_METHOD(hold_copy), METH_NOARGS, NULL},
    {"release", MR_METHOD(hold_release), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, hold_dealloc},
    {Py_tp_traverse, hold_traverse},
    {Py_tp_clear, hold_clear},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec hold_spec = {"meshrdma._core.Hold", sizeof(HoldObject), 0,
                         MR_INTERNAL_TYPE | Py_TPFLAGS_HAVE_GC, slots};
