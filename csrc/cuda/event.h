/* A list of CUDA events, which stands for the work that some streams had queued at one moment. */
#pragma once

#include "cuda/driver.h"

struct mesh_cuda_event {
    struct mesh_cuda_event *next;
    cu_context context;
    cu_event event;
};

/* Records an event on the stream and adds it to `*events`, unless the stream is idle. `gpu` matters
 * only for a default stream, where 0 means the thread's current GPU. Call this on the thread that
 * named the stream, since one of the default streams is per thread. */
bool mesh_cuda_event_record(struct mesh_cuda_event **events, uintptr_t stream, unsigned gpu,
                            struct mesh_error *error);
/* Drops the events that have completed, so an empty list means that all have. Returns false if the
 * work has failed. */
bool mesh_cuda_event_poll(struct mesh_cuda_event **events, struct mesh_error *error);
void mesh_cuda_event_free(struct mesh_cuda_event *events);
