/* Where the kernel would copy a piece between two processes slowly (see base/copy.h), it copies to
 * or from a stand-in here instead. Belongs to one lane. Zeroed memory is an empty one. */
#pragma once

#include <stdlib.h>

#include "base/copy.h"
#include "link/peer.h"

enum {
    MESH_DETOUR_PIECES = MESH_INLINE_BYTES / MESH_COPY_SHORT, /* more than one slice can have */
    MESH_DETOUR_STEP = 2 * MESH_COPY_SLOW_WITHIN,
    MESH_DETOUR_BYTES = MESH_INLINE_BYTES + MESH_DETOUR_PIECES * MESH_DETOUR_STEP,
};

struct mesh_detour {
    char *bytes; /* allocated on first use */
    size_t used;
    unsigned arrival_count;
    struct mesh_arrival {
        char *here, *stand_in;
        size_t length;
    } arrivals[MESH_DETOUR_PIECES];
};

/* The address in this process that the kernel should use for a piece of the current slice. */
static inline char *mesh_detour_place(struct mesh_detour *detour, enum mesh_op op, char *here,
                                      const char *there, size_t length)
{
    bool is_read = op == MESH_READ;
    if (!mesh_copy_is_slow(is_read ? here : there, is_read ? there : here, length))
        return here;
    if (!detour->bytes && !(detour->bytes = malloc(MESH_DETOUR_BYTES)))
        return here; /* slower, and still right */
    /* At the same place in a cache line as the peer's bytes, no distance is a slow one. */
    char *stand_in = detour->bytes + detour->used;
    stand_in += ((uintptr_t)there - (uintptr_t)stand_in) % MESH_DETOUR_STEP;
    detour->used = (size_t)(stand_in - detour->bytes) + length;
    if (is_read)
        detour->arrivals[detour->arrival_count++] = (struct mesh_arrival){here, stand_in, length};
    else
        mesh_copy(stand_in, here, length);
    return stand_in;
}

/* Ends the slice. A read's bytes are delivered only if the kernel copied them all. */
static inline void mesh_detour_finish(struct mesh_detour *detour, bool has_copied)
{
    for (unsigned i = 0; has_copied && i < detour->arrival_count; i++) {
        const struct mesh_arrival *arrival = &detour->arrivals[i];
        mesh_copy(arrival->here, arrival->stand_in, arrival->length);
    }
    detour->used = detour->arrival_count = 0;
}

static inline void mesh_detour_free(struct mesh_detour *detour)
{
    free(detour->bytes);
    detour->bytes = NULL;
}
