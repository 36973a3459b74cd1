/* A progress thread: pumps the lanes that have work, polls for a moment, then sleeps. */
#pragma once

#include "base/list.h"
#include "progress/spin.h"

struct mesh_lane;

struct mesh_loop {
    int poller, doorbell;
    pthread_t thread;

    pthread_mutex_t lock;
    bool is_running, is_stopping;
    struct mesh_list mail; /* lanes that need a look */
    atomic_bool has_mail, is_asleep;

    /* The thread's own. */
    struct mesh_list active, lent;
    struct mesh_spin spin;
    bool is_spinning;
    uint64_t polled_at, next_audit;
    unsigned doublings; /* of the period between audits */
};

void mesh_loop_init(struct mesh_loop *loop);
bool mesh_loop_start(struct mesh_loop *loop,
                     struct mesh_error *error); /* if it is not running yet */
void mesh_loop_stop(struct mesh_loop *loop);    /* its lanes must be retired */

/* Any thread may call these. */
void mesh_loop_notify(struct mesh_lane *lane);
/* The thread forgets the closed lane. It holds the lane's link until then. */
void mesh_loop_retire(struct mesh_lane *lane);
