#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool mesh_fail(struct mesh_error *error, enum mesh_status status, const char *format, ...)
{
    if (!error)
        return false;
    error->status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

bool mesh_fail_call(struct mesh_error *error, enum mesh_status status, const char *call, int code)
{
    return mesh_fail(error, status, "%s failed: %s", call, strerror(code));
}
