/* The Link type, which wraps link/link.h. The transports' extension modules create its objects. */
#pragma once

#include "python/types.h"

extern PyType_Spec link_spec;

/* Takes over the reference to `link`. */
PyObject *wrap_link(struct mesh_link *link);
struct mesh_link *link_of(PyObject *object);
