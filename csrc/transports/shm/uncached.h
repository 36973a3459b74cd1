/* Writes a run of bytes past the caches, straight to memory.
 *
 * AMD's processors have a cache for every few cores, and a line passes between two of those several
 * times more slowly than by way of memory. On Intel's, ordinary stores are the faster. */
#pragma once

#include <string.h>

#include "base/system.h"

enum { MESH_UNCACHED_LINE = 64 };

#ifdef __x86_64__
#include <emmintrin.h>

static inline bool mesh_uncached_pays(void)
{
    return __builtin_cpu_is("amd");
}

static inline void mesh_uncached_line(char *line, const char *from)
{
    for (size_t at = 0; at < MESH_UNCACHED_LINE; at += sizeof(__m128i))
        _mm_stream_si128((void *)(line + at), _mm_loadu_si128((const void *)(from + at)));
}

/* C11's atomics do not order these stores. */
static inline void mesh_uncached_fence(void)
{
    _mm_sfence();
}
#else
static inline bool mesh_uncached_pays(void)
{
    return false;
}

static inline void mesh_uncached_line(char *line, const char *from)
{
    memcpy(line, from, MESH_UNCACHED_LINE);
}

static inline void mesh_uncached_fence(void)
{
}
#endif

/* Only whole lines bypass the caches, so the start of one is held until its end comes. */
struct mesh_uncached {
    char *line;
    size_t held;
    char bytes[MESH_UNCACHED_LINE];
};

/* Until the next flush, each write must begin where the last one ended. */
static inline void mesh_uncached_write(struct mesh_uncached *run, char *to, const char *from,
                                       size_t length)
{
    size_t at = MESH_MIN(length, -(uintptr_t)to % MESH_UNCACHED_LINE);
    if (!run->held) {
        memcpy(to, from, at);
    } else {
        memcpy(run->bytes + run->held, from, at);
        if ((run->held += at) < MESH_UNCACHED_LINE)
            return;
        mesh_uncached_line(run->line, run->bytes);
    }
    for (; length - at >= MESH_UNCACHED_LINE; at += MESH_UNCACHED_LINE)
        mesh_uncached_line(to + at, from + at);
    run->line = to + at;
    run->held = length - at;
    memcpy(run->bytes, from + at, run->held);
}

/* Afterwards all that was written is ordered as ordinary stores are. */
static inline void mesh_uncached_flush(struct mesh_uncached *run)
{
    if (run->held)
        memcpy(run->line, run->bytes, run->held);
    run->held = 0;
    mesh_uncached_fence();
}
