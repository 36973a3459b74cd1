#include "base/error.h"

#include <stdio.h>
#include <string.h>

bool mesh_vfail(struct mesh_error *error, enum mesh_status status, const char *format,
                va_list arguments)
{
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    return false;
}

bool mesh_fail(struct mesh_error *error, enum mesh_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    mesh_vfail(error, status, format, arguments);
    va_end(arguments);
    return false;
}

bool mesh_fail_call(struct mesh_error *error, enum mesh_status status, const char *call, int code)
{
    return mesh_fail(error, status, "%s failed: %s", call, strerror(code));
}
