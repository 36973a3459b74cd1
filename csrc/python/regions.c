#include "python/regions.h"

#include <structmember.h>

#include "base/page_locks.h"
#include "link/remotes.h"
#include "python/arguments.h"
#include "python/docstrings.h"

/* `name` keeps the interned text, with which the lookup hits the type's cache. */
static PyObject *attribute_of(PyObject *object, PyObject **name, const char *text)
{
    if (!*name)
        *name = PyUnicode_InternFromString(text);
    return *name ? PyObject_GetAttr(object, *name) : NULL;
}

bool elements_from(PyObject *description, uint64_t length, struct mesh_elements **elements)
{
    static PyObject *shape_name, *strides_name;
    struct mesh_stride axes[MESH_MAX_AXES];
    PyObject *shape = attribute_of(description, &shape_name, "shape");
    PyObject *strides = shape ? attribute_of(description, &strides_name, "strides") : NULL;
    Py_ssize_t rank =
        strides && strides != Py_None ? MESH_MIN(PyList_Size(shape), MESH_MAX_AXES) : 0;
    for (Py_ssize_t i = 0; i < rank && !PyErr_Occurred(); i++) {
        PyObject *stride = PyList_GetItem(strides, i);
        axes[i].count = PyLong_AsUnsignedLongLongMask(PyList_GetItem(shape, i));
        axes[i].bytes = stride ? (uint64_t)llabs(PyLong_AsLongLong(stride)) : 0;
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    *elements = PyErr_Occurred() ? NULL : mesh_elements_new(length, axes, (unsigned)rank);
    return !PyErr_Occurred();
}

PyObject *engine_add_region(EngineObject *self, PyObject *arguments)
{
    struct mesh_region model = {0};
    unsigned long long address;
    int writable;
    PyObject *description, *tensor;
    if (!PyArg_ParseTuple(arguments, "sKKIpLIOO", &model.name, &address, &model.length,
                          &model.access, &writable, &model.arena_offset, &model.gpu, &description,
                          &tensor) ||
        !elements_from(description, model.length, &model.elements))
        return NULL;
    PyObject *name = PyUnicode_FromString(model.name);
    LocalRegionObject *handle = name ? PyObject_New(LocalRegionObject, local_region_type) : NULL;
    if (!handle) {
        Py_XDECREF(name);
        free(model.elements);
        return NULL;
    }
    model.base = (char *)(uintptr_t)address;
    model.writable = writable;
    model.is_private = !*model.name;
    handle->context = mesh_context_ref(self->context);
    handle->region = mesh_region_add(&self->context->regions, &model);
    handle->is_retired = false;
    handle->name = name;
    handle->tensor = tensor == Py_None ? NULL : Py_NewRef(tensor);
    return (PyObject *)handle;
}

PyObject *engine_owns(EngineObject *self, PyObject *handle)
{
    if (Py_IS_TYPE(handle, local_region_type))
        return PyBool_FromLong(((LocalRegionObject *)handle)->context == self->context);
    return PyBool_FromLong(Py_IS_TYPE(handle, remote_region_type) &&
                           ((RemoteRegionObject *)handle)->remote->peer->context == self->context);
}

PyObject *engine_retire(EngineObject *self, PyObject *arguments)
{
    LocalRegionObject *handle;
    double timeout;
    if (!PyArg_ParseTuple(arguments, "O!d", local_region_type, &handle, &timeout))
        return NULL;
    bool is_retired;
    struct mesh_region *region = handle->region;
    /* Only waiting and deregistering from a NIC are worth the GIL, which is slow to get back. */
    if (timeout || atomic_load(&region->memhs))
        MESH_WITHOUT_GIL(is_retired =
                             mesh_region_retire(region, mesh_now() + to_nanoseconds(timeout)));
    else
        is_retired = mesh_region_retire(region, 0);
    handle->is_retired |= is_retired;
    if (is_retired)
        Py_CLEAR(handle->tensor); /* torch will not swap a tensor that has a weak reference. */
    return PyBool_FromLong(is_retired);
}

/* torch has no negative strides, so the region starts where its tensor does. */
int tensor_has_moved(LocalRegionObject *handle)
{
    static PyObject *data_ptr;
    if (!handle->tensor)
        return false;
    if (!data_ptr && !(data_ptr = PyUnicode_InternFromString("data_ptr")))
        return -1;
    PyObject *tensor = PyObject_CallNoArgs(handle->tensor);
    if (tensor == Py_None) {
        Py_DECREF(tensor);
        Py_CLEAR(handle->tensor);
        return false;
    }
    PyObject *address = tensor ? PyObject_CallMethodObjArgs(tensor, data_ptr, NULL) : NULL;
    int has_moved = address ? PyLong_AsVoidPtr(address) != handle->region->base : -1;
    Py_XDECREF(address);
    Py_XDECREF(tensor);
    return has_moved;
}

/* This takes system calls, so a transfer does not ask. The flag is cleared before an unlock. */
static bool has_lost_pages(const struct mesh_region *region)
{
    return atomic_load(&region->has_locked_pages) &&
           !mesh_pages_are_locked(region->base, region->length) &&
           atomic_load(&region->has_locked_pages);
}

static PyObject *local_has_moved(LocalRegionObject *self, void *unused)
{
    int has_moved = has_lost_pages(self->region) || mesh_region_is_remapped(self->region)
                        ? true
                        : tensor_has_moved(self);
    return has_moved < 0 ? NULL : PyBool_FromLong(has_moved);
}

static PyObject *local_can_move(LocalRegionObject *self, void *unused)
{
    return PyBool_FromLong(self->tensor || self->region->backing);
}

static void local_dealloc(LocalRegionObject *self)
{
    Py_XDECREF(self->tensor);
    Py_DECREF(self->name);
    /* A region that could not be retired may still be in use, so it is left allocated. One that was
     * not even withdrawn comes from a registration that an exception has cut short. */
    if (!mesh_context_is_inherited(self->context) &&
        (self->is_retired ||
         (!atomic_load(&self->region->withdrawn) && mesh_region_retire(self->region, 0)))) {
        mesh_region_free(self->region);
        mesh_context_unref(self->context);
    }
    mesh_python_free(self);
}

static PyObject *local_name(LocalRegionObject *self, void *unused)
{
    return Py_NewRef(self->name);
}

static PyObject *local_id(LocalRegionObject *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(self->region->id);
}

static PyObject *local_is_withdrawn(LocalRegionObject *self, void *unused)
{
    return PyBool_FromLong(atomic_load(&self->region->withdrawn));
}

static PyObject *local_nbytes(LocalRegionObject *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(self->region->length);
}

static PyObject *local_repr(LocalRegionObject *self)
{
    return PyUnicode_FromFormat("<LocalRegion '%s', %llu bytes>", self->region->name,
                                (unsigned long long)self->region->length);
}

static PyGetSetDef local_fields[] = {
    MESH_GETTER("name", local_name, DOC_LOCAL_REGION_NAME),
    MESH_GETTER("nbytes", local_nbytes, DOC_LOCAL_REGION_NBYTES),
    MESH_GETTER("_id", local_id),
    MESH_GETTER("_is_withdrawn", local_is_withdrawn),
    MESH_GETTER("_can_move", local_can_move),
    MESH_GETTER("_has_moved", local_has_moved),
    {0},
};

static PyType_Slot local_slots[] = {
    {Py_tp_doc, DOC_LOCAL_REGION},
    {Py_tp_dealloc, local_dealloc},
    {Py_tp_repr, local_repr},
    {Py_tp_getset, local_fields},
    {0},
};

PyType_Spec local_region_spec = {"meshrdma.LocalRegion", sizeof(LocalRegionObject), 0,
                                 MESH_INTERNAL_TYPE, local_slots};

static void remote_dealloc(RemoteRegionObject *self)
{
    struct mesh_peer *peer = self->remote->peer;
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    if (!mesh_context_is_inherited(peer->context))
        mesh_remote_unref(self->remote);
    Py_DECREF(self->peer);
    Py_DECREF(self->alias);
    Py_DECREF(self->description);
    mesh_python_free(self);
}

static PyObject *remote_name(RemoteRegionObject *self, void *unused)
{
    return PyUnicode_FromString(self->remote->name);
}

static PyObject *remote_nbytes(RemoteRegionObject *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(self->remote->length);
}

static PyObject *remote_peer(RemoteRegionObject *self, void *unused)
{
    return Py_NewRef(self->alias);
}

static PyObject *remote_description(RemoteRegionObject *self, void *unused)
{
    return Py_NewRef(self->description);
}

static PyObject *remote_is_current(RemoteRegionObject *self, void *unused)
{
    return PyBool_FromLong(atomic_load(&self->remote->is_current));
}

static PyObject *remote_repr(RemoteRegionObject *self)
{
    return PyUnicode_FromFormat("<RemoteRegion '%s' of %R, %llu bytes>", self->remote->name,
                                self->alias, (unsigned long long)self->remote->length);
}

static PyGetSetDef remote_fields[] = {
    MESH_GETTER("name", remote_name, DOC_REMOTE_REGION_NAME),
    MESH_GETTER("nbytes", remote_nbytes, DOC_REMOTE_REGION_NBYTES),
    MESH_GETTER("peer", remote_peer, DOC_REMOTE_REGION_PEER),
    MESH_GETTER("_description", remote_description),
    MESH_GETTER("_is_current", remote_is_current),
    {0},
};

static PyMemberDef remote_members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(RemoteRegionObject, weak_references), READONLY,
     NULL},
    {0},
};

static PyType_Slot remote_slots[] = {
    {Py_tp_members, remote_members}, {Py_tp_doc, DOC_REMOTE_REGION},
    {Py_tp_dealloc, remote_dealloc}, {Py_tp_repr, remote_repr},
    {Py_tp_getset, remote_fields},   {0},
};

PyType_Spec remote_region_spec = {"meshrdma.RemoteRegion", sizeof(RemoteRegionObject), 0,
                                  MESH_INTERNAL_TYPE, remote_slots};
