/* The thread that serves every control socket: heartbeats, revocations, deadlines and teardown.
 * It moves no bulk data and runs no Python, so neither can make a healthy agent look dead. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_link;

struct mesh_monitor {
    uint64_t timeout; /* how long a peer or a lane may be silent */
    int poller;
    pthread_t thread;

    pthread_mutex_t lock; /* guards what follows */
    int doorbell;
    bool is_stopping;
    struct mesh_list arrivals;

    struct mesh_list links; /* the thread's; each holds a reference */
};

bool mesh_monitor_start(struct mesh_monitor *monitor, uint64_t timeout, struct mesh_error *error);
void mesh_monitor_stop(struct mesh_monitor *monitor); /* closes any link that is left */
bool mesh_monitor_add(struct mesh_monitor *monitor, struct mesh_link *link,
                      struct mesh_error *error);
void mesh_monitor_notify(
    struct mesh_monitor *monitor); /* a link has failed, or a deadline is near */
