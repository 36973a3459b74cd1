/* The thread that serves every control socket: heartbeats, revocations, deadlines and teardown.
 * It moves no bulk data and runs no Python, so neither can make a healthy agent look dead. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mr_link;

struct mr_monitor {
    uint64_t timeout; /* how long a peer or a lane may be silent */
    int poller;
    pthread_t thread;

    pthread_mutex_t lock; /* guards what follows */
    int bell;
    bool is_stopping;
    struct mr_list arrivals;

    struct mr_list links; /* the thread's; each holds a reference */
};

bool mr_monitor_start(struct mr_monitor *monitor, uint64_t timeout, struct mr_error *error);
void mr_monitor_stop(struct mr_monitor *monitor); /* closes any link that is left */
bool mr_monitor_add(struct mr_monitor *monitor, struct mr_link *link, struct mr_error *error);
void mr_monitor_notify(struct mr_monitor *monitor); /* a link has failed, or a deadline is near */
