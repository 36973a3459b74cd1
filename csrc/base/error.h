/* How the data plane reports failure. The binding turns each status into one exception class. */
#pragma once

#include <stdbool.h>

/* There is a status for each public error class, since the agent also fails transfers with errors
 * of its own. */
enum mesh_status {
    MESH_OK,
    MESH_PEER_UNAVAILABLE,
    MESH_TRANSPORT_UNAVAILABLE,
    MESH_STALE_REGION,
    MESH_OUT_OF_BOUNDS,
    MESH_ACCESS_DENIED,
    MESH_REGISTRATION_FAILED,
    MESH_TIMED_OUT, /* This must come before the status of its Python base class. */
    MESH_CANCELLED,
    MESH_INBOX_FULL,
    MESH_AUTH_FAILED,
    MESH_CONTROL_PLANE_FAILED,
    MESH_ALIAS_IN_USE,
    MESH_REGION_NOT_FOUND,
    MESH_VERSION_UNAVAILABLE,
    MESH_CHECKSUM_MISMATCH,
    MESH_LEASE_EXPIRED,
    MESH_OUT_OF_RESOURCES,
    MESH_OTHER,
    MESH_STATUS_COUNT,
};

struct mesh_error {
    enum mesh_status status;
    char message[1020];
};

#define MESH_PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))

/* These fill `error` and return false, so that `return mesh_fail(...)` ends a failing function.
 * A null `error` discards the reason. */
bool mesh_fail(struct mesh_error *error, enum mesh_status status, const char *format, ...)
    MESH_PRINTF(3);
/* If `code` says that descriptors or memory are short, the status is MESH_OUT_OF_RESOURCES. */
bool mesh_fail_call(struct mesh_error *error, enum mesh_status status, const char *call, int code);
