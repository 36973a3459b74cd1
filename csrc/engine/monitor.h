/* The monitor thread serves every control socket: heartbeats, active messages, revocations,
 * leases, joins, deadlines and teardown. It moves no bulk data and runs no Python, so neither of
 * those can make a healthy agent look dead. */
#pragma once

#include "base/list.h"
#include "base/system.h"
#include "link/lease_owner.h"

struct mesh_context;
struct mesh_link;

struct mesh_tls;

struct mesh_monitor {
    struct mesh_context *context;
    uint64_t timeout; /* how long a peer or a lane may be silent */
    int poller;
    pthread_t thread;

    pthread_mutex_t lock; /* guards `is_stopping` and `arrivals`, which holds newly started links */
    bool is_stopping;
    struct mesh_list arrivals;

    /* Only the monitor thread uses these. */
    struct mesh_list links; /* It has a reference to each link. */
    struct mesh_lease_owner lease_owner;
};

bool mesh_monitor_start(struct mesh_context *context, uint64_t timeout, struct mesh_error *error);
/* Closes any link that is left, and ends the thread. */
void mesh_monitor_stop(struct mesh_monitor *monitor);

/* Starts a new link's lanes and heartbeats, and hands the link to the monitor thread. This takes
 * over `control_fd` and `tls`, which may be null, even if it fails. The peer's earlier link must be
 * closed. */
bool mesh_monitor_start_link(struct mesh_link *link, int control_fd, struct mesh_tls *tls,
                             uint64_t heartbeat_period, struct mesh_error *error);
