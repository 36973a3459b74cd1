/* meshrdma._core.TlsSession, which Python holds until a link takes its socket over. */
#pragma once

#include "python/api.h"

extern PyType_Spec tls_spec;
extern PyMethodDef tls_functions[];

/* A converter for PyArg_ParseTuple, from a TlsSession or None. The object keeps the session. */
int to_tls(PyObject *object, void *tls);
bool take_tls(PyObject *object, struct mesh_tls **tls);
