/* The thread that serves every control socket: heartbeats, revocations, deadlines and teardown.
 * It moves no bulk data and runs no Python, so neither can make a healthy agent look dead. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_context;
struct mesh_link;

struct mesh_monitor {
    struct mesh_context *context;
    uint64_t timeout; /* how long a peer or a lane may be silent */
    int poller;
    pthread_t thread;

    pthread_mutex_t lock; /* guards what follows */
    bool is_stopping;
    struct mesh_list arrivals;

    struct mesh_list links; /* the thread's; each holds a reference */
};

bool mesh_monitor_start(struct mesh_context *context, uint64_t timeout, struct mesh_error *error);
void mesh_monitor_stop(struct mesh_monitor *monitor); /* closes any link that is left */

/* Takes over `control_fd` in any case. The peer's earlier link must be closed. */
bool mesh_monitor_start_link(struct mesh_link *link, int control_fd, uint64_t heartbeat_period,
                             struct mesh_error *error);
