/* The work that some CUDA streams had queued at one moment. */
#pragma once

#include "cuda/driver.h"

struct mesh_cuda_event {
    struct mesh_cuda_event *next;
    cu_context context;
    cu_event event;
};

/* Adds to the list `*marks`, unless the stream is idle. `gpu` matters only for a default stream,
 * where 0 means the thread's current one. Call it on the thread that named the stream, since one
 * default stream is per thread. */
bool mesh_cuda_event_record(struct mesh_cuda_event **events, uintptr_t stream, unsigned gpu,
                            struct mesh_error *error);
/* Drops those that have been reached, so an empty list means all. False if the work has failed. */
bool mesh_cuda_event_poll(struct mesh_cuda_event **events, struct mesh_error *error);
void mesh_cuda_event_free(struct mesh_cuda_event *events);

/* Between polls. A callback from the driver would never come after a failed kernel. */
void mesh_cuda_event_pause(void);
