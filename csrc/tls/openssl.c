#include "tls/openssl.h"

#include <dlfcn.h>
#include <string.h>

#include "base/system.h"

struct mesh_openssl_calls mesh_openssl;

/* The copy that Python's ssl module has loaded comes first, so that the process has only one. */
static void *open_system_library(void)
{
    static const char *const names[] = {"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};
    void *library = NULL;
    for (size_t i = 0; i < MESH_COUNT(names) && !library; i++)
        library = dlopen(names[i], RTLD_NOW | RTLD_NOLOAD);
    for (size_t i = 0; i < MESH_COUNT(names) && !library; i++)
        library = dlopen(names[i], RTLD_NOW);
    return library ? library : dlopen(names[0], RTLD_NOW); /* The error names the usual one. */
}

bool mesh_openssl_load(const char *path, struct mesh_error *error)
{
#define SLOT(result, name, ...) {#name, offsetof(struct mesh_openssl_calls, name)},
    static const struct {
        const char *name;
        size_t offset;
    } slots[] = {MESH_OPENSSL_CALLS(SLOT)};

    void *library = path ? dlopen(path, RTLD_NOW) : open_system_library();
    if (!library)
        return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "%s", dlerror());
    struct mesh_openssl_calls calls;
    for (size_t i = 0; i < MESH_COUNT(slots); i++) {
        void *address = dlsym(library, slots[i].name);
        if (!address)
            return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "%s", dlerror());
        memcpy((char *)&calls + slots[i].offset, &address, sizeof address);
    }
    if (!mesh_openssl.SSL_new)
        mesh_openssl = calls;
    return true;
}
