/* Conversions of Python arguments that several files need. */
#pragma once

#include "python/api.h"

#include "base/system.h"

/* The limit is far beyond any real wait, and far from overflowing. */
static inline uint64_t to_nanoseconds(double seconds)
{
    return seconds > 0 ? (uint64_t)(MESH_MIN(seconds, 1e9) * MESH_SECOND) : 0;
}

/* A converter for PyArg_ParseTuple, from None or a reading of time.monotonic(). */
static inline int to_deadline(PyObject *seconds, void *deadline)
{
    double value = seconds == Py_None ? 0 : PyFloat_AsDouble(seconds);
    *(uint64_t *)deadline = seconds == Py_None ? MESH_NEVER : to_nanoseconds(value);
    return value != -1 || !PyErr_Occurred();
}

static inline PyObject *wrong_count(void)
{
    PyErr_SetString(PyExc_TypeError, "wrong number of arguments");
    return NULL;
}
