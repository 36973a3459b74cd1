/* A channel's way to and from device memory, which neither a pipe nor the CPU may touch. */
#pragma once

#include <sys/uio.h>

#include "bytestream/wire.h"
#include "cuda/copier.h"

/* One direction. Zeroed memory is an idle one, which holds no buffer. */
struct mesh_staging {
    struct mesh_copier *copier;
    size_t used;
    unsigned started, count; /* of `landings` */
    struct mesh_upload {
        char *target, *source;
        uint32_t length, gpu;
        uint32_t due; /* how many of the frame's bytes must have arrived */
    } uploads[MESH_WIRE_MAX_PIECES];
};

/* Returns where the bytes will be in host memory, after a settle. */
char *mesh_staging_fetch(struct mesh_staging *staging, unsigned gpu, const char *source,
                         size_t length);

/* Returns where in host memory to receive bytes that end at `due` in their frame. */
char *mesh_staging_expect(struct mesh_staging *staging, unsigned gpu, char *target, size_t length,
                          size_t due);
/* Starts the copies whose bytes have arrived, so that they overlap the rest of the frame. */
void mesh_staging_advance(struct mesh_staging *staging, size_t arrived);

/* Waits for the copies that have been fetched or started. */
bool mesh_staging_wait(struct mesh_staging *staging, struct mesh_error *error);
/* Settles it if need be, and makes it idle. */
void mesh_staging_release(struct mesh_staging *staging);
