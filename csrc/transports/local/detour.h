/* Where the kernel would copy a piece between two processes slowly (see base/copy.h), it copies to
 * or from a stand-in here instead. Belongs to one lane. Zeroed memory is an empty one. */
#pragma once

#include <stdlib.h>

#include "base/copy.h"
#include "core/peer.h"

enum {
    MR_DETOUR_PIECES = MR_INLINE_BYTES / MR_COPY_SHORT, /* more than one slice can have */
    MR_DETOUR_STEP = 2 * MR_COPY_SLOW_WITHIN,
    MR_DETOUR_BYTES = MR_INLINE_BYTES + MR_DETOUR_PIECES * MR_DETOUR_STEP,
};

struct mr_detour {
    char *bytes; /* allocated on first use */
    size_t used;
    unsigned arrival_count;
    struct mr_arrival {
        char *here, *stand_in;
        size_t length;
    } arrivals[MR_DETOUR_PIECES];
};

/* The address in this process that the kernel should use for a piece of the current slice. */
static inline char *mr_detour_place(struct mr_detour *detour, enum mr_op op, char *here,
                                    const char *there, size_t length)
{
    bool is_read = op == MR_READ;
    if (!mr_copy_is_slow(is_read ? here : there, is_read ? there : here, length))
        return here;
    if (!detour->bytes && !(detour->bytes = malloc(MR_DETOUR_BYTES)))
        return here; /* slower, and still right */
    /* At the same place in a cache line as the peer's bytes, no distance is a slow one. */
    char *stand_in = detour->bytes + detour->used;
    stand_in += ((uintptr_t)there - (uintptr_t)stand_in) % MR_DETOUR_STEP;
    detour->used = (size_t)(stand_in - detour->bytes) + length;
    if (is_read)
        detour->arrivals[detour->arrival_count++] = (struct mr_arrival){here, stand_in, length};
    else
        mr_copy(stand_in, here, length);
    return stand_in;
}

/* Ends the slice. A read's bytes are delivered only if the kernel copied them all. */
static inline void mr_detour_finish(struct mr_detour *detour, bool has_copied)
{
    for (unsigned i = 0; has_copied && i < detour->arrival_count; i++) {
        const struct mr_arrival *arrival = &detour->arrivals[i];
        mr_copy(arrival->here, arrival->stand_in, arrival->length);
    }
    detour->used = detour->arrival_count = 0;
}

static inline void mr_detour_free(struct mr_detour *detour)
{
    free(detour->bytes);
    detour->bytes = NULL;
}
