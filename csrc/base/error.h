/* How the data plane reports failure. The binding turns each status into one exception class. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>

/* One for each public error class, since the agent fails transfers with errors of its own too. */
enum mr_status {
    MR_OK,
    MR_PEER_UNAVAILABLE,
    MR_TRANSPORT_UNAVAILABLE,
    MR_STALE_REGION,
    MR_OUT_OF_BOUNDS,
    MR_ACCESS_DENIED,
    MR_REGISTRATION_FAILED,
    MR_TIMED_OUT, /* before its base class */
    MR_CANCELLED,
    MR_INBOX_FULL,
    MR_AUTH_FAILED,
    MR_CONTROL_PLANE_FAILED,
    MR_ALIAS_IN_USE,
    MR_REGION_NOT_FOUND,
    MR_VERSION_UNAVAILABLE,
    MR_CHECKSUM_MISMATCH,
    MR_OTHER,
    MR_STATUS_COUNT,
};

struct mr_error {
    enum mr_status status;
    char message[1020];
};

#define MR_PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))

/* These fill `error` and return false, so that `return mr_fail(...)` ends a failing function. */
bool mr_fail(struct mr_error *error, enum mr_status status, const char *format, ...) MR_PRINTF(3);
bool mr_vfail(struct mr_error *error, enum mr_status status, const char *format, va_list arguments)
    __attribute__((format(printf, 3, 0)));
bool mr_fail_call(struct mr_error *error, enum mr_status status, const char *call, int code);
