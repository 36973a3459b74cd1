#include "python/errors.h"

static const char *const class_names[MESH_STATUS_COUNT] = {
    [MESH_PEER_UNAVAILABLE] = "PeerUnavailable",
    [MESH_TRANSPORT_UNAVAILABLE] = "TransportUnavailable",
    [MESH_STALE_REGION] = "StaleRegion",
    [MESH_OUT_OF_BOUNDS] = "OutOfBounds",
    [MESH_ACCESS_DENIED] = "AccessDenied",
    [MESH_REGISTRATION_FAILED] = "RegistrationError",
    [MESH_TIMED_OUT] = "TransferTimeout",
    [MESH_CANCELLED] = "TransferCancelled",
    [MESH_INBOX_FULL] = "InboxFull",
    [MESH_AUTH_FAILED] = "AuthError",
    [MESH_CONTROL_PLANE_FAILED] = "ControlPlaneError",
    [MESH_ALIAS_IN_USE] = "AliasInUse",
    [MESH_REGION_NOT_FOUND] = "RegionNotFound",
    [MESH_VERSION_UNAVAILABLE] = "VersionUnavailable",
    [MESH_CHECKSUM_MISMATCH] = "ChecksumMismatch",
    [MESH_LEASE_EXPIRED] = "LeaseExpired",
    [MESH_OUT_OF_RESOURCES] = "OutOfResources",
    [MESH_OTHER] = "MeshError",
};

static PyObject *classes[MESH_STATUS_COUNT];

bool import_errors(void)
{
    PyObject *module = PyImport_ImportModule("meshrdma._errors");
    bool ok = module;
    for (int status = MESH_OK + 1; ok && status < MESH_STATUS_COUNT; status++)
        ok = (classes[status] = PyObject_GetAttrString(module, class_names[status])) != NULL;
    Py_XDECREF(module);
    return ok;
}

const char *error_class_name(enum mesh_status status)
{
    return class_names[status];
}

PyObject *exception_from(const struct mesh_error *error)
{
    return PyObject_CallFunction(classes[error->status], "N", mesh_python_text(error->message));
}

/* PyErr_Format decodes the message as leniently as mesh_python_text does. */
PyObject *raise_error(const struct mesh_error *error)
{
    return PyErr_Format(classes[error->status], "%s", error->message);
}

bool error_from(PyObject *exception, struct mesh_error *error)
{
    int status = MESH_OK + 1;
    while (status < MESH_OTHER && !PyErr_GivenExceptionMatches(exception, classes[status]))
        status++;
    PyObject *text = PyObject_Str(exception);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (message)
        mesh_fail(error, (enum mesh_status)status, "%s", message);
    Py_XDECREF(text);
    return message;
}

bool check_not_inherited(const struct mesh_context *context)
{
    if (!mesh_context_is_inherited(context))
        return true;
    PyErr_SetString(classes[MESH_OTHER],
                    "this agent belongs to the process that this one was forked "
                    "from; start a new agent here");
    return false;
}

bool check_running(const struct mesh_context *context)
{
    if (!check_not_inherited(context))
        return false;
    if (!atomic_load_explicit(&context->is_stopped, memory_order_relaxed))
        return true;
    PyErr_SetString(classes[MESH_OTHER], "the agent has been shut down");
    return false;
}
