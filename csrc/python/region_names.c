#include "python/region_names.h"

#include "python/arguments.h"

static bool check_handle(PyObject *handle)
{
    if (!Py_IS_TYPE(handle, local_region_type))
        PyErr_SetString(PyExc_TypeError, "expected a LocalRegion");
    return Py_IS_TYPE(handle, local_region_type);
}

static bool withdraw(LocalRegionObject *handle, PyObject *ending)
{
    if (atomic_load(&handle->region->withdrawn))
        return true;
    if (PySet_Add(ending, (PyObject *)handle))
        return false;
    atomic_store(&handle->region->withdrawn, true);
    return true;
}

static bool give_name(EngineObject *self, LocalRegionObject *handle, PyObject *ending,
                      PyObject *replaced)
{
    if (atomic_load(&handle->region->withdrawn))
        return true; /* A shutdown has ended it already. */
    LocalRegionObject *old = (LocalRegionObject *)PyDict_GetItem(self->locals, handle->name);
    if ((old && (PyList_Append(replaced, (PyObject *)old) || !withdraw(old, ending))) ||
        PyDict_SetItem(self->locals, handle->name, (PyObject *)handle))
        return false;
    self->named_bytes += handle->region->length - (old ? old->region->length : 0);
    return true;
}

/* Arguments: a dict whose values are the handles, ending, limit. */
PyObject *engine_name_regions(EngineObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 3)
        return wrong_count();
    Py_ssize_t limit = PyLong_AsSsize_t(arguments[2]);
    /* This comes first, since allocating may run a finalizer. */
    PyObject *replaced = PyErr_Occurred() ? NULL : PyList_New(0), *handle;
    Py_ssize_t total = PyDict_Size(self->locals), at = 0;
    while (replaced && PyDict_Next(arguments[0], &at, NULL, &handle)) {
        if (check_handle(handle))
            total += !PyDict_GetItem(self->locals, ((LocalRegionObject *)handle)->name);
        else
            Py_CLEAR(replaced);
    }
    if (replaced && total > limit) {
        Py_DECREF(replaced);
        Py_RETURN_NONE;
    }
    for (at = 0; replaced && PyDict_Next(arguments[0], &at, NULL, &handle);)
        if (!give_name(self, (LocalRegionObject *)handle, arguments[1], replaced))
            Py_CLEAR(replaced);
    return replaced;
}

/* Arguments: handle, ending. */
PyObject *engine_withdraw(EngineObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 2)
        return wrong_count();
    LocalRegionObject *handle = (LocalRegionObject *)arguments[0];
    if (!check_handle(arguments[0]) || !withdraw(handle, arguments[1]))
        return NULL;
    if (PyDict_GetItem(self->locals, handle->name) != arguments[0])
        Py_RETURN_FALSE;
    self->named_bytes -= handle->region->length;
    return PyDict_DelItem(self->locals, handle->name) ? NULL : Py_NewRef(Py_True);
}

PyObject *engine_named_bytes(EngineObject *self, PyObject *unused)
{
    return PyLong_FromUnsignedLongLong(self->named_bytes);
}
