/* Translates between the data plane's statuses and the classes of meshrdma._errors. */
#include "python/objects.h"

static const char *const class_names[MR_STATUS_COUNT] = {
    [MR_PEER_UNAVAILABLE] = "PeerUnavailable",
    [MR_TRANSPORT_UNAVAILABLE] = "TransportUnavailable",
    [MR_STALE_REGION] = "StaleRegion",
    [MR_OUT_OF_BOUNDS] = "OutOfBounds",
    [MR_ACCESS_DENIED] = "AccessDenied",
    [MR_REGISTRATION_FAILED] = "RegistrationError",
    [MR_TIMED_OUT] = "TransferTimeout",
    [MR_CANCELLED] = "TransferCancelled",
    [MR_INBOX_FULL] = "InboxFull",
    [MR_AUTH_FAILED] = "AuthError",
    [MR_CONTROL_PLANE_FAILED] = "ControlPlaneError",
    [MR_ALIAS_IN_USE] = "AliasInUse",
    [MR_REGION_NOT_FOUND] = "RegionNotFound",
    [MR_VERSION_UNAVAILABLE] = "VersionUnavailable",
    [MR_CHECKSUM_MISMATCH] = "ChecksumMismatch",
    [MR_OTHER] = "MeshError",
};

static PyObject *classes[MR_STATUS_COUNT];

bool import_errors(void)
{
    PyObject *module = PyImport_ImportModule("meshrdma._errors");
    bool ok = module;
    for (int status = MR_OK + 1; ok && status < MR_STATUS_COUNT; status++)
        ok = (classes[status] = PyObject_GetAttrString(module, class_names[status])) != NULL;
    Py_XDECREF(module);
    return ok;
}

const char *error_class_name(enum mr_status status)
{
    return class_names[status];
}

PyObject *exception_from(const struct mr_error *error)
{
    return PyObject_CallFunction(classes[error->status], "N", mr_python_text(error->message));
}

PyObject *raise_error(const struct mr_error *error)
{
    PyObject *exception = exception_from(error);
    if (exception) {
        PyErr_SetObject(classes[error->status], exception);
        Py_DECREF(exception);
    }
    return NULL;
}

bool error_from(PyObject *exception, struct mr_error *error)
{
    int status = MR_OK + 1;
    while (status < MR_OTHER && !PyErr_GivenExceptionMatches(exception, classes[status]))
        status++;
    PyObject *text = PyObject_Str(exception);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (message)
        mr_fail(error, (enum mr_status)status, "%s", message);
    Py_XDECREF(text);
    return message;
}

bool check_not_inherited(const struct mr_engine *engine)
{
    if (!mr_engine_is_inherited(engine))
        return true;
    PyErr_SetString(classes[MR_OTHER], "this agent belongs to the process that this one was forked "
                                       "from; start a new agent here");
    return false;
}

bool check_running(const struct mr_engine *engine)
{
    if (!check_not_inherited(engine))
        return false;
    if (!atomic_load_explicit(&engine->is_stopped, memory_order_relaxed))
        return true;
    PyErr_SetString(classes[MR_OTHER], "the agent has been shut down");
    return false;
}
