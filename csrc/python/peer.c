#include "python/peer.h"

#include "link/pinning.h"
#include "link/remotes.h"
#include "python/errors.h"
#include "python/regions.h"

typedef struct {
    PyObject ob_base;
    struct mesh_peer *peer;
    PyObject *alias;
} PeerObject;

PyObject *engine_new_peer(EngineObject *engine, PyObject *alias)
{
    const char *text = PyUnicode_AsUTF8AndSize(alias, NULL);
    PeerObject *self = text ? PyObject_New(PeerObject, peer_type) : NULL;
    if (self) {
        self->peer = mesh_peer_new(engine->context, text);
        self->alias = Py_NewRef(alias);
    }
    return (PyObject *)self;
}

struct mesh_peer *peer_of(PyObject *object)
{
    if (Py_IS_TYPE(object, peer_type))
        return ((PeerObject *)object)->peer;
    PyErr_SetString(PyExc_TypeError, "expected a Peer");
    return NULL;
}

static void peer_dealloc(PeerObject *self)
{
    if (!mesh_context_is_inherited(self->peer->context))
        mesh_peer_unref(self->peer);
    Py_DECREF(self->alias);
    mesh_python_free(self);
}

static PyObject *peer_adopt(PeerObject *self, PyObject *arguments)
{
    unsigned long long id, address, length;
    const char *name;
    unsigned access;
    int is_on_gpu;
    PyObject *description;
    struct mesh_elements *elements;
    if (!PyArg_ParseTuple(arguments, "KsKKIpO", &id, &name, &address, &length, &access, &is_on_gpu,
                          &description) ||
        !elements_from(description, length, &elements))
        return NULL;
    RemoteRegionObject *handle = PyObject_New(RemoteRegionObject, remote_region_type);
    if (!handle) {
        free(elements);
        return NULL;
    }
    struct mesh_remote *remote = mesh_remote_adopt(self->peer, id, name, length, access);
    remote->is_on_gpu = is_on_gpu;
    remote->address = address;
    free(remote->elements); /* Only a thread with the GIL reads them. */
    remote->elements = elements;
    *handle = (RemoteRegionObject){
        handle->ob_base,        remote, Py_NewRef((PyObject *)self), Py_NewRef(self->alias),
        Py_NewRef(description), NULL};
    return (PyObject *)handle;
}

static PyObject *peer_forget(PeerObject *self, PyObject *arguments)
{
    unsigned long long id;
    if (!PyArg_ParseTuple(arguments, "K", &id))
        return NULL;
    mesh_remote_forget(self->peer, id);
    Py_RETURN_NONE;
}

static PyObject *peer_resume(PeerObject *self, PyObject *unused)
{
    MESH_WITHOUT_GIL(mesh_peer_resume(self->peer));
    Py_RETURN_NONE;
}

static PyObject *peer_purge(PeerObject *self, PyObject *unused)
{
    mesh_peer_purge(self->peer);
    Py_RETURN_NONE;
}

static PyObject *peer_fail_parked(PeerObject *self, PyObject *exception)
{
    struct mesh_error error;
    if (!error_from(exception, &error))
        return NULL;
    mesh_peer_fail_parked(self->peer, &error);
    Py_RETURN_NONE;
}

static PyObject *peer_end(PeerObject *self, PyObject *exception)
{
    struct mesh_error error;
    if (!error_from(exception, &error))
        return NULL;
    mesh_peer_end(self->peer, &error);
    Py_RETURN_NONE;
}

static PyObject *peer_take_counts(PeerObject *self, PyObject *unused)
{
    pthread_mutex_lock(&self->peer->lock);
    struct mesh_counts counts = self->peer->counts;
    self->peer->counts = (struct mesh_counts){0};
    pthread_mutex_unlock(&self->peer->lock);
    if (!memcmp(&counts, &(struct mesh_counts){0}, sizeof counts))
        Py_RETURN_NONE;

    typedef unsigned long long count;
    PyObject *errors = PyList_New(0);
    for (enum mesh_status status = 0; errors && status < MESH_STATUS_COUNT; status++)
        if (counts.errors[status])
            mesh_python_append(&errors, Py_BuildValue("sK", error_class_name(status),
                                                      (count)counts.errors[status]));
    PyObject *latencies = errors ? PyList_New(0) : NULL;
    for (int i = 0; latencies && i < MESH_LATENCY_BUCKETS; i++)
        mesh_python_append(&latencies, PyLong_FromUnsignedLongLong(counts.latencies[i]));
    return Py_BuildValue("KKKKNdN", (count)counts.transfers[0], (count)counts.transfers[1],
                         (count)counts.bytes[0], (count)counts.bytes[1], errors,
                         (double)counts.nanoseconds / MESH_SECOND, latencies);
}

static PyObject *peer_id(PeerObject *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(self->peer->id);
}

static PyObject *peer_alias(PeerObject *self, void *unused)
{
    return Py_NewRef(self->alias);
}

static PyObject *peer_has_parked(PeerObject *self, void *unused)
{
    pthread_mutex_lock(&self->peer->lock);
    bool has_parked = !mesh_list_is_empty(&self->peer->parked);
    pthread_mutex_unlock(&self->peer->lock);
    return PyBool_FromLong(has_parked);
}

static PyObject *peer_is_busy(PeerObject *self, void *unused)
{
    pthread_mutex_lock(&self->peer->lock);
    struct mesh_link *link = self->peer->link;
    bool is_busy = link && (link->slices_in_flight || atomic_load(&self->peer->waiting));
    pthread_mutex_unlock(&self->peer->lock);
    return PyBool_FromLong(is_busy || mesh_pinning_is_for(self->peer));
}

static PyMethodDef methods[] = {
    MESH_METHOD("adopt", peer_adopt, METH_VARARGS),
    MESH_METHOD("forget", peer_forget, METH_VARARGS),
    MESH_METHOD("resume", peer_resume, METH_NOARGS),
    MESH_METHOD("purge", peer_purge, METH_NOARGS),
    MESH_METHOD("fail_parked", peer_fail_parked, METH_O),
    MESH_METHOD("take_counts", peer_take_counts, METH_NOARGS),
    MESH_METHOD("end", peer_end, METH_O),
    {0},
};

static PyGetSetDef fields[] = {
    MESH_GETTER("id", peer_id),
    MESH_GETTER("alias", peer_alias),
    MESH_GETTER("is_busy", peer_is_busy),
    MESH_GETTER("has_parked", peer_has_parked),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, peer_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, fields},
    {0},
};

PyType_Spec peer_spec = {"meshrdma._core.Peer", sizeof(PeerObject), 0, MESH_INTERNAL_TYPE, slots};
