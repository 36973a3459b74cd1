/* Copies users' bytes at full speed, wherever they lie.
 *
 * libc and the kernel make long copies with `rep movsb`, which on AMD Zen 3 is five to ten times
 * slower when, within their pages, the target lies 1 to 31 bytes past the source. That is common:
 * mapped memory starts a page, and a large numpy array starts 16 bytes into one. */
#pragma once

#include <string.h>

#include "base/system.h"

enum {
    MESH_COPY_SHORT = 2 * MESH_KIB, /* up to this, libc copies with vector instructions */
    MESH_COPY_SLOW_WITHIN = 32,
};

/* Only the addresses count, so either may be another process's. */
static inline bool mesh_copy_is_slow(const void *to, const void *from, size_t length)
{
#ifdef __x86_64__
    size_t distance = ((uintptr_t)to - (uintptr_t)from) % (4 * MESH_KIB);
    return length > MESH_COPY_SHORT && distance && distance < MESH_COPY_SLOW_WITHIN &&
           __builtin_cpu_is("amd");
#else
    (void)to, (void)from, (void)length;
    return false;
#endif
}

static inline void mesh_copy(void *to, const void *from, size_t length)
{
    if (!mesh_copy_is_slow(to, from, length)) {
        memcpy(to, from, length);
        return;
    }
    /* Not memcpy, which the compiler would turn into `rep movs` once it knows a bound. */
    for (size_t at = 0; at < length; at += MESH_COPY_SHORT)
        memmove((char *)to + at, (const char *)from + at, MESH_MIN(length - at, MESH_COPY_SHORT));
}
