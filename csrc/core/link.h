/* One epoch of a connection: an authenticated control socket and one transport's lanes.
 *
 * Any fault fails the whole link. Closing it then ends all access in both directions, and the agent
 * builds a new one. */
#pragma once

#include "core/control.h"
#include "core/fence.h"
#include "core/heartbeat.h"
#include "core/lane.h"
#include "core/transport.h"

enum { MR_MAX_LANES = 160 };

struct mr_link {
    const struct mr_transport *transport;
    atomic_uint refs;
    struct mr_peer *peer;
    uint64_t id;
    unsigned lane_count; /* constant once started */
    struct mr_lane *lanes[MR_MAX_LANES];
    struct mr_control control;
    struct mr_clocks clocks;

    /* Guarded by the peer's lock. */
    bool is_draining;
    unsigned slices_in_flight;
    unsigned abandoned_writes; /* slices among those; no other write starts until they end */
    struct mr_fences fences;
    struct mr_list letters_sent;           /* and not yet known to have arrived */
    uint32_t credit_used[MR_LETTER_KINDS]; /* by our letters */
    uint32_t credit_taken[MR_LETTER_KINDS], credit_owed[MR_LETTER_KINDS]; /* the peer's */

    atomic_bool failed;
    struct mr_error error; /* written once, before `failed` */

    pthread_mutex_t lifecycle; /* held while starting or closing; guards what follows */
    bool is_started, is_closed;
    _Atomic uint32_t visitors; /* threads that use the transport's state outside a lane */

    struct mr_list monitor_node; /* the monitor's, with the times */
    uint64_t heartbeat_period, next_heartbeat, heard_at;
};

/* For transports. `size` covers their own structure, which comes zeroed. */
void *mr_link_new(size_t size, const struct mr_transport *transport, struct mr_peer *peer);
/* Takes over the lane, which must come from malloc. */
void mr_link_add_lane(struct mr_link *link, struct mr_lane *lane);

/* Takes over `control_fd` in any case. The peer's earlier link must be closed. */
bool mr_link_start(struct mr_link *link, int control_fd, uint64_t heartbeat_period,
                   struct mr_error *error);

/* Any thread, with or without a lane's lock. Fails queued transfers, and has the link closed. */
void mr_link_fail(struct mr_link *link, const char *format, ...) MR_PRINTF(2);
/* The same by our own choice. The other end reports `goodbye` as its reason. */
void mr_link_part(struct mr_link *link, const char *reason, const char *goodbye);
/* On return no lane touches memory any more. The link must have failed. Takes no caller's lock. */
void mr_link_close(struct mr_link *link);
bool mr_link_is_quiet(struct mr_link *link);

/* Holds off the transport's `close`. False, and no leave is due, if the link has failed. */
bool mr_link_enter(struct mr_link *link);
void mr_link_leave(struct mr_link *link);

/* Pins a region and describes it for the other end. The caller frees `*grant`. */
bool mr_link_grant(struct mr_link *link, struct mr_region *region, void **grant, size_t *length,
                   struct mr_error *error);

/* Sets lanes going on work that the calling thread has just queued. */
void mr_link_push(struct mr_link *link, int queue);

/* Has every lane pumped soon. The peer's lock may be held. */
void mr_link_notify_lanes(struct mr_link *link);

void mr_link_unref(struct mr_link *link);

static inline struct mr_link *mr_link_ref(struct mr_link *link)
{
    atomic_fetch_add_explicit(&link->refs, 1, memory_order_relaxed);
    return link;
}
