/* Stages a channel's GPU data through host memory, since neither a pipe nor the CPU may touch
 * device memory.
 *
 * The process has a fixed number of staging buffers. A channel that gets none does not wait: it
 * copies a little at a time through its own buffers, with `copier`. */
#pragma once

#include <sys/uio.h>

#include "bytestream/wire.h"
#include "cuda/copier.h"

/* The state of one direction. Zeroed memory is an idle one, which holds no buffer. */
struct mesh_staging {
    struct mesh_copier *copier;
    char *buffer; /* the copier's, or null */
    size_t used;
    unsigned started, count; /* counts of `uploads`, which are the copies to the GPU */
    struct mesh_upload {
        char *target, *source;
        uint32_t length, gpu;
        uint32_t due; /* where these bytes end in the frame */
    } uploads[MESH_WIRE_MAX_PIECES];
};

/* Adds a copy from the GPU, and returns where its bytes will be after mesh_copier_finish. This
 * and the next return null, and add nothing, if there is no buffer. */
char *mesh_staging_fetch(struct mesh_staging *staging, unsigned gpu, const char *source,
                         size_t length);

/* Returns where in host memory to receive bytes that end at `due` in their frame. */
char *mesh_staging_expect(struct mesh_staging *staging, unsigned gpu, char *target, size_t length,
                          size_t due);
/* Starts the uploads whose bytes have arrived, so that they overlap with the rest of the frame. */
void mesh_staging_advance(struct mesh_staging *staging, size_t arrived);

/* Waits for any copies, and makes the staging idle. */
void mesh_staging_release(struct mesh_staging *staging);
