#include "base/error.h"

#include <errno.h>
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

static const char *remedy_for_shortage(int code)
{
    switch (code) {
    case EMFILE:
    case ETOOMANYREFS: /* Too many descriptors are on their way through Unix sockets. */
        return "check `ulimit -n`";
    case ENFILE:
        return "check the sysctl fs.file-max";
    case ENOMEM:
    case ENOBUFS:
        return "check `ulimit -v` and the free memory";
    default:
        return NULL;
    }
}

bool mesh_fail_call(struct mesh_error *error, enum mesh_status status, const char *call, int code)
{
    const char *remedy = remedy_for_shortage(code);
    if (remedy)
        return mesh_fail(error, MESH_OUT_OF_RESOURCES, "%s failed: %s; %s", call, strerror(code),
                         remedy);
    return mesh_fail(error, status, "%s failed: %s", call, strerror(code));
}
