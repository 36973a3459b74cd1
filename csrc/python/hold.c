#include "python/hold.h"

#include "python/arguments.h"

typedef struct {
    PyObject ob_base;
    PyObject *keeper; /* the object that owns the bytes; null once released */
    PyObject *guard;  /* an object whose existence keeps `keeper` from being resized, or null */
    bool *resizable;  /* the flag in a torch storage that `keeper` keeps alive, or null */
    unsigned generation;
} HoldObject;

/* Maps the address of a `resizable` flag to twice the number of its holds, plus the flag's value
 * before the first hold. */
static struct mesh_map counts;
static unsigned generation; /* how often forget_holds has cleared `counts` */

static uintptr_t add_to_count(bool *resizable, int change)
{
    uintptr_t count = (uintptr_t)mesh_map_remove(&counts, (uintptr_t)resizable);
    count = (count ? count : *resizable) + 2 * (uintptr_t)change;
    if (count > 1)
        mesh_map_add(&counts, (uintptr_t)resizable, (void *)count);
    return count;
}

static PyObject *new_hold(PyObject *keeper, PyObject *guard, bool *resizable)
{
    HoldObject *self = PyObject_New(HoldObject, hold_type);
    if (!self)
        return NULL;
    *self =
        (HoldObject){self->ob_base, Py_XNewRef(keeper), Py_XNewRef(guard), resizable, generation};
    if (resizable) {
        add_to_count(resizable, 1);
        *resizable = false;
    }
    return (PyObject *)self;
}

/* Arguments: keeper[, guard]. */
static PyObject *hold(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    return count ? new_hold(arguments[0], count > 1 ? arguments[1] : NULL, NULL) : wrong_count();
}

/* Arguments: a torch storage, and the address of its `resizable` flag. */
static PyObject *hold_storage(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 2)
        return wrong_count();
    bool *resizable = PyLong_AsVoidPtr(arguments[1]);
    return PyErr_Occurred() ? NULL : new_hold(arguments[0], NULL, resizable);
}

static PyObject *hold_copy(HoldObject *self, PyObject *unused)
{
    return new_hold(self->keeper, self->guard, self->resizable);
}

static PyObject *hold_release(HoldObject *self, PyObject *unused)
{
    if (self->resizable && self->generation == generation)
        *self->resizable = add_to_count(self->resizable, -1) == 1;
    self->resizable = NULL;
    Py_CLEAR(self->guard);
    Py_CLEAR(self->keeper);
    Py_RETURN_NONE;
}

static void hold_dealloc(HoldObject *self)
{
    Py_DECREF(hold_release(self, NULL));
    mesh_python_free(self);
}

static PyObject *is_held(PyObject *module, PyObject *address)
{
    void *flag = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL
                            : PyBool_FromLong(mesh_map_get(&counts, (uintptr_t)flag) != NULL);
}

/* A forked child calls this, since no transfer uses its copies of the tensors. */
static PyObject *forget_holds(PyObject *module, PyObject *unused)
{
    for (size_t i = 0; i < counts.capacity; i++)
        if (counts.slots[i].value)
            *(bool *)(uintptr_t)counts.slots[i].key = (uintptr_t)counts.slots[i].value & 1;
    mesh_map_clear(&counts);
    generation++;
    Py_RETURN_NONE;
}

PyMethodDef hold_functions[] = {
    MESH_METHOD("hold", hold, METH_FASTCALL),
    MESH_METHOD("hold_storage", hold_storage, METH_FASTCALL),
    MESH_METHOD("is_held", is_held, METH_O),
    MESH_METHOD("forget_holds", forget_holds, METH_NOARGS),
    {0},
};

static PyMethodDef methods[] = {
    MESH_METHOD("copy", hold_copy, METH_NOARGS),
    MESH_METHOD("release", hold_release, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, hold_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec hold_spec = {"meshrdma._core.Hold", sizeof(HoldObject), 0, MESH_INTERNAL_TYPE, slots};
