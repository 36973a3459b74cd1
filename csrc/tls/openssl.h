/* Loads OpenSSL at run time, so that a host without it can still make the links that need none. */
#pragma once

#include "base/error.h"
#include "tls/api.h"

#define MESH_OPENSSL_NUMBER(name, value) MESH_##name = value,
enum { MESH_OPENSSL_CONSTANTS(MESH_OPENSSL_NUMBER) };

#define MESH_OPENSSL_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
struct mesh_openssl_calls {
    MESH_OPENSSL_CALLS(MESH_OPENSSL_POINTER)
};

extern struct mesh_openssl_calls mesh_openssl;

/* Fills `mesh_openssl` from the library `path`, or if that is null, from the system's. The first
 * library that works stays in use. One thread at a time may call this. */
bool mesh_openssl_load(const char *path, struct mesh_error *error);
