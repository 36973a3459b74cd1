/* Compiles only if csrc/tls/api.h agrees with OpenSSL's headers. */
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "tls/api.h"

#define SAME_NUMBER(name, value) _Static_assert(name == (value), #name);
MESH_OPENSSL_CONSTANTS(SAME_NUMBER)

#define SAME_CALL(result, name, ...)                                                               \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);
MESH_OPENSSL_CALLS(SAME_CALL)
