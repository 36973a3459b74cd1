/* One epoch of a connection: an authenticated control socket and one transport's lanes.
 *
 * Any fault fails the whole link. Closing it then ends all access in both directions, and the agent
 * builds a new one. */
#pragma once

#include "link/control.h"
#include "link/fence.h"
#include "link/heartbeat.h"
#include "link/lane.h"
#include "link/transport.h"

enum { MESH_MAX_LANES = 160 };

struct mesh_link {
    const struct mesh_transport *transport;
    atomic_uint refs;
    struct mesh_peer *peer;
    uint64_t id;
    unsigned lane_count; /* constant once started */
    struct mesh_lane *lanes[MESH_MAX_LANES];
    struct mesh_control control;
    struct mesh_clocks clocks;

    /* Guarded by the peer's lock. */
    bool is_draining;
    unsigned slices_in_flight;
    unsigned abandoned_writes; /* slices among those; no other write starts until they end */
    struct mesh_fences fences;
    struct mesh_list ams_sent;           /* and not yet known to have arrived */
    uint32_t credit_used[MESH_AM_KINDS]; /* by our letters */
    uint32_t credit_taken[MESH_AM_KINDS], credit_owed[MESH_AM_KINDS]; /* the peer's */

    atomic_bool failed;
    struct mesh_error error; /* written once, before `failed` */

    pthread_mutex_t lifecycle; /* held while starting or closing; guards what follows */
    bool is_started, is_closed;
    _Atomic uint32_t users; /* threads that use the transport's state outside a lane */

    struct mesh_list monitor_node; /* the monitor's, with the times */
    uint64_t heartbeat_period, next_heartbeat, heard_at;
};

/* For transports. `size` covers their own structure, which comes zeroed. */
void *mesh_link_new(size_t size, const struct mesh_transport *transport, struct mesh_peer *peer);
/* Takes over the lane, which must come from malloc. */
void mesh_link_add_lane(struct mesh_link *link, struct mesh_lane *lane);

/* Any thread, with or without a lane's lock. Fails queued transfers, and has the link closed. */
void mesh_link_fail(struct mesh_link *link, const char *format, ...) MESH_PRINTF(2);
/* The same by our own choice. The other end reports `goodbye` as its reason. */
void mesh_link_fail_with_goodbye(struct mesh_link *link, const char *reason, const char *goodbye);
/* On return no lane touches memory any more. The link must have failed. Takes no caller's lock. */
void mesh_link_close(struct mesh_link *link);
bool mesh_link_is_quiesced(struct mesh_link *link);

/* Holds off the transport's `close`. False, and no leave is due, if the link has failed. */
bool mesh_link_acquire(struct mesh_link *link);
void mesh_link_release(struct mesh_link *link);

/* Pins a region and describes it for the other end. The caller frees `*grant`. */
bool mesh_link_pack_rkey(struct mesh_link *link, struct mesh_region *region, void **packed,
                         size_t *length, struct mesh_error *error);

/* Sets lanes going on work that the calling thread has just queued. */
void mesh_link_push(struct mesh_link *link, int queue);

/* Has every lane pumped soon. The peer's lock may be held. */
void mesh_link_notify_lanes(struct mesh_link *link);

void mesh_link_unref(struct mesh_link *link);

static inline struct mesh_link *mesh_link_ref(struct mesh_link *link)
{
    atomic_fetch_add_explicit(&link->refs, 1, memory_order_relaxed);
    return link;
}
