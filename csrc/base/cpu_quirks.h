/* Every workaround for one kind of processor. Each applies only on the processors that have the
 * quirk, which cpu_quirks.c detects once, when the library is loaded. MESHRDMA_CPU_QUIRKS=0 turns
 * them all off, and MESHRDMA_CPU_QUIRKS=1 turns them on whatever the processor. They change only
 * speed, so two peers need not agree. */
#pragma once

#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "base/system.h"

extern struct mesh_cpu_quirks {
    bool has_slow_rep_movsb; /* quirk 1 */
    bool has_split_cache;    /* quirk 2 */
} mesh_cpu_quirks;

/* Fails if MESHRDMA_CPU_QUIRKS has an invalid value. */
bool mesh_cpu_quirks_check(struct mesh_error *error);

/* Quirk 1: a slow `rep movsb`, on AMD Zen 3 and Zen 4 (glibc bug 30994).
 *
 * libc and the kernel make long copies with that instruction. It is five to ten times slower, as
 * measured on Zen 3, when the target's offset in its page is 1 to 31 bytes more than the source's.
 * That is common: mapped memory starts a page, and a large numpy array starts 16 bytes into one.
 * There are three workarounds, for the three parties that copy. */

enum {
    MESH_COPY_SHORT = 2 * MESH_KIB, /* up to this length, libc copies with vector instructions */
    MESH_COPY_SLOW_WITHIN = 32,
};

/* This looks only at the addresses, so either may belong to another process. */
static inline bool mesh_copy_is_slow(const void *to, const void *from, size_t length)
{
    size_t distance = ((uintptr_t)to - (uintptr_t)from) % (4 * MESH_KIB);
    return length > MESH_COPY_SHORT && distance && distance < MESH_COPY_SLOW_WITHIN &&
           mesh_cpu_quirks.has_slow_rep_movsb;
}

/* (a) Our own copies of users' bytes use this in place of memcpy. */
static inline void mesh_copy(void *to, const void *from, size_t length)
{
    if (!mesh_copy_is_slow(to, from, length)) {
        memcpy(to, from, length);
        return;
    }
    /* This avoids memcpy, which the compiler would turn into `rep movs` once it knows a bound. */
    for (size_t at = 0; at < length; at += MESH_COPY_SHORT)
        memmove((char *)to + at, (const char *)from + at, MESH_MIN(length - at, MESH_COPY_SHORT));
}

/* (b) process_vm_readv and process_vm_writev copy to or from a bounce buffer at a harmless offset.
 * Each shm copy lane has one. Zeroed memory is an empty one. */
enum {
    MESH_BOUNCE_SLICE_BYTES = 256 * MESH_KIB, /* the most between two calls of mesh_bounce_finish */
    MESH_BOUNCE_PIECES = MESH_BOUNCE_SLICE_BYTES / MESH_COPY_SHORT,
    MESH_BOUNCE_STEP = 2 * MESH_COPY_SLOW_WITHIN,
    MESH_BOUNCE_BYTES = MESH_BOUNCE_SLICE_BYTES + MESH_BOUNCE_PIECES * MESH_BOUNCE_STEP,
};

struct mesh_bounce {
    char *bytes; /* allocated on first use, and freed by the lane */
    size_t used;
    unsigned read_count;
    struct mesh_bounced_read {
        char *here, *bounced;
        size_t length;
    } reads[MESH_BOUNCE_PIECES];
};

/* Returns the address in this process that the kernel should use for one piece. */
static inline char *mesh_bounce_place(struct mesh_bounce *bounce, bool is_read, char *here,
                                      const char *there, size_t length)
{
    if (!mesh_copy_is_slow(is_read ? here : there, is_read ? there : here, length))
        return here;
    if (!bounce->bytes && !(bounce->bytes = malloc(MESH_BOUNCE_BYTES)))
        return here; /* The copy is slower, but still correct. */
    /* At the same offset in a cache line as the peer's bytes, no distance is a slow one. */
    char *bounced = bounce->bytes + bounce->used;
    bounced += ((uintptr_t)there - (uintptr_t)bounced) % MESH_BOUNCE_STEP;
    bounce->used = (size_t)(bounced - bounce->bytes) + length;
    if (is_read)
        bounce->reads[bounce->read_count++] = (struct mesh_bounced_read){here, bounced, length};
    else
        mesh_copy(bounced, here, length);
    return bounced;
}

/* Empties the buffer. A read's bytes are delivered only if the kernel has copied them all. */
static inline void mesh_bounce_finish(struct mesh_bounce *bounce, bool has_copied)
{
    for (unsigned i = 0; has_copied && i < bounce->read_count; i++)
        mesh_copy(bounce->reads[i].here, bounce->reads[i].bounced, bounce->reads[i].length);
    bounce->used = bounce->read_count = 0;
}

/* (c) For the kernel's copies to and from sockets, bytestream/wire.h pads the head of a frame of at
 * least PAD_FROM bytes to a multiple of PAD_TO. A drained socket starts a new page, and large
 * tensors start near the start of a page too, so a bare head would put the two at a slow distance.
 * The padding is part of the protocol, so it applies on every processor and cannot be turned off.
 */
enum { MESH_WIRE_PAD_FROM = 64 * MESH_KIB, MESH_WIRE_PAD_TO = 64 };

/* Quirk 2: a split last-level cache, on every AMD Zen.
 *
 * Each group of a few cores has its own cache. As measured on Zen 3, a line passes between two such
 * caches several times more slowly than by way of memory. So the shm ring writes bulk data with
 * non-temporal stores, which bypass the caches. On Intel processors ordinary stores are faster. */

enum { MESH_NON_TEMPORAL_LINE = 64 };

#ifdef __x86_64__
static inline void mesh_non_temporal_line(char *line, const char *from)
{
    for (size_t at = 0; at < MESH_NON_TEMPORAL_LINE; at += sizeof(__m128i))
        _mm_stream_si128((void *)(line + at), _mm_loadu_si128((const void *)(from + at)));
}

/* C11's atomics do not order these stores. */
static inline void mesh_non_temporal_fence(void)
{
    _mm_sfence();
}
#else
static inline void mesh_non_temporal_line(char *line, const char *from)
{
    memcpy(line, from, MESH_NON_TEMPORAL_LINE);
}

static inline void mesh_non_temporal_fence(void)
{
}
#endif

/* Writes a contiguous range with non-temporal stores. Only whole cache lines bypass the caches, so
 * the start of a line is held here until its end arrives. Zeroed memory is a new writer. */
struct mesh_non_temporal {
    char *line;
    size_t held;
    char bytes[MESH_NON_TEMPORAL_LINE];
};

/* Until the next flush, each write must begin where the last one ended. */
static inline void mesh_non_temporal_write(struct mesh_non_temporal *writer, char *to,
                                           const char *from, size_t length)
{
    size_t at = MESH_MIN(length, -(uintptr_t)to % MESH_NON_TEMPORAL_LINE);
    if (!writer->held) {
        memcpy(to, from, at);
    } else {
        memcpy(writer->bytes + writer->held, from, at);
        if ((writer->held += at) < MESH_NON_TEMPORAL_LINE)
            return;
        mesh_non_temporal_line(writer->line, writer->bytes);
    }
    for (; length - at >= MESH_NON_TEMPORAL_LINE; at += MESH_NON_TEMPORAL_LINE)
        mesh_non_temporal_line(to + at, from + at);
    writer->line = to + at;
    writer->held = length - at;
    memcpy(writer->bytes, from + at, writer->held);
}

/* After this call, everything that was written is ordered as ordinary stores are. */
static inline void mesh_non_temporal_flush(struct mesh_non_temporal *writer)
{
    if (writer->held)
        memcpy(writer->line, writer->bytes, writer->held);
    writer->held = 0;
    mesh_non_temporal_fence();
}
