/* Translates between the data plane's statuses and the classes of meshrdma._errors. */
#pragma once

#include "python/types.h"

bool import_errors(void);
const char *error_class_name(enum mesh_status status);
PyObject *raise_error(const struct mesh_error *error);
PyObject *exception_from(const struct mesh_error *error);
bool error_from(PyObject *exception, struct mesh_error *error);

/* These two raise, and return false, if the engine cannot be used. */
bool check_not_inherited(const struct mesh_context *context);
bool check_running(const struct mesh_context *context);
