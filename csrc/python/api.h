/* The functions and helpers that meshrdma._core shares with the transports' extension modules. */
#pragma once

#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/fork.h"

struct mesh_link;
struct mesh_peer;
struct mesh_tls;

#define MESH_API_CAPSULE "meshrdma._core._api"

/* All of these need the GIL. One that returns null has set an exception. */
struct mesh_python_api {
    PyObject *(*raise)(const struct mesh_error *error); /* It always returns null. */
    struct mesh_peer *(*peer_of)(PyObject *object);
    struct mesh_link *(*link_of)(PyObject *object);
    /* Takes over the reference. Dropping the object closes the link. */
    PyObject *(*wrap_link)(struct mesh_link *link);
    /* Takes the session out of a TlsSession. None gives null. */
    bool (*take_tls)(PyObject *object, struct mesh_tls **tls);
};

/* Runs a statement that may block, and that touches no Python object. */
#define MESH_WITHOUT_GIL(statement)                                                                \
    do {                                                                                           \
        PyThreadState *saved_ = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(saved_);                                                              \
    } while (0)

/* An entry of a method table, which holds every signature under one type, and an entry of a table
 * of read-only attributes. The flags of a method follow its function. A docstring may come last. */
#define MESH_METHOD(name, function, ...)                                                           \
    {name, (PyCFunction)(void (*)(void))function, .ml_flags = __VA_ARGS__}
#define MESH_GETTER(name, function, ...) {name, (getter)function, .set = NULL, __VA_ARGS__}

#define MESH_INTERNAL_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

static inline void mesh_python_free(void *object)
{
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static inline bool mesh_python_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && !PyModule_AddType(module, *type);
}

/* Appends `item` and takes over its reference. If `item` is null, or on failure, clears `*list`. */
static inline void mesh_python_append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item))
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

/* Decodes leniently, since a message can quote a peer or be cut in the middle of a character. */
static inline PyObject *mesh_python_text(const char *text)
{
    return PyUnicode_FromFormat("%s", text);
}

static inline const struct mesh_python_api *mesh_python_import_api(void)
{
    PyObject *core = PyImport_ImportModule("meshrdma._core");
    Py_XDECREF(core); /* PyCapsule_Import finds only a module that has been imported. */
    return core ? PyCapsule_Import(MESH_API_CAPSULE, 0) : NULL;
}

typedef void (*mesh_python_release)(void *resource);

/* An object that owns one resource of a transport, such as a device. A forked child leaves the
 * resource alone. */
typedef struct {
    PyObject ob_base;
    void *resource; /* null once it has been closed or given away */
    mesh_python_release release;
    unsigned fork_depth;
} OwnerObject;

/* Takes over `resource` in any case. */
static inline PyObject *mesh_python_own(PyTypeObject *type, void *resource,
                                        mesh_python_release release)
{
    OwnerObject *self = PyObject_New(OwnerObject, type);
    if (self)
        *self = (OwnerObject){self->ob_base, resource, release, mesh_fork_depth};
    else
        release(resource);
    return (PyObject *)self;
}

/* These two are an OwnerObject's method for closing, and its destructor. */
static inline PyObject *mesh_python_owner_close(OwnerObject *self, PyObject *unused)
{
    if (self->resource && self->fork_depth == mesh_fork_depth)
        self->release(self->resource);
    self->resource = NULL;
    Py_RETURN_NONE;
}

static inline void mesh_python_owner_dealloc(OwnerObject *self)
{
    Py_DECREF(mesh_python_owner_close(self, NULL));
    mesh_python_free(self);
}
