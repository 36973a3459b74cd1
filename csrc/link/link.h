/* A link is one epoch of the connection with a peer: an authenticated control socket and the lanes
 * of one transport. Any fault fails the whole link, and the agent then builds a new one.
 *
 * The files in link/ are one state machine, mostly under the peer's lock, and so they call each
 * other. A link goes through these states in order, except that it can fail in any of the first
 * four:
 *
 * - New (mesh_link_new): the transport adds its lanes.
 * - Started (mesh_monitor_start_link): it is `peer->newest_link`. Heartbeats flow, it serves the
 *   peer's requests, and rkeys can be unpacked. Our own transfers are still parked.
 * - Attached (mesh_peer_attach): it is also `peer->link`, and carries our transfers.
 * - Draining (mesh_peer_drain, only if it is to be replaced): it finishes the transfers that it
 *   has, and new ones are parked for its successor.
 * - Failed (mesh_link_fail): it is detached from the peer, queued transfers fail, and no lane takes
 *   another turn.
 * - Closed (mesh_link_close, usually on the monitor thread): the lanes are closed, the slices in
 *   flight have failed, the rkeys are dropped, and the agent gets MESH_EVENT_LINK_DOWN.
 * - Quiesced (mesh_link_is_quiesced): the peer can no longer touch our memory. Only shm reaches
 *   this state later than Closed, if the peer is in the middle of a copy.
 *
 * Locks are taken in this order:
 *
 * 1. The context's `join_lock`, the link's `lifecycle`, or its control socket's `receive_lock`.
 * 2. A lane's `lock`, and then its `borrow_lock`.
 * 3. The inbox's lock.
 * 4. The peer's lock, and then the dialogue's.
 * 5. One leaf lock: that of a control socket, a progress thread, the region table, the events,
 *    the deadlines, the deliveries, the leases, the pinnings, the join queue or the
 *    monitor's doorbell.
 *
 * The monitor's own lock comes after `lifecycle` and before its doorbell's. A region's `memh_lock`
 * is held while memory is registered, which is slow, so none of these locks may be held with it. */
#pragma once

#include "link/black_hole.h"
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
    struct mesh_black_hole black_hole;

    /* The peer's lock guards these. */
    bool is_draining;
    unsigned slices_in_flight;
    /* Abandoned write slices in flight. No write starts until they end. */
    unsigned abandoned_writes;
    struct mesh_list unended_writes; /* uses of leases whose END_WRITE waits for those slices */
    struct mesh_fences fences;
    struct mesh_list ams_sent; /* active messages that are sent and not yet acknowledged */
    uint32_t credit_used[MESH_AM_KINDS]; /* by the active messages that we sent */
    /* The credit that the peer's active messages have used, and the part of it that we can
     * return. */
    uint32_t credit_taken[MESH_AM_KINDS], credit_owed[MESH_AM_KINDS];

    _Atomic(char *) note; /* from malloc, or null; see mesh_link_note */
    atomic_bool failed;
    struct mesh_error error;   /* written once, before `failed` is set */
    atomic_bool heard_goodbye; /* The peer chose to end the link. */

    pthread_mutex_t lifecycle; /* held while starting or closing; guards what follows */
    bool is_started, is_closed;
    _Atomic uint32_t users; /* threads between mesh_link_acquire and mesh_link_release */

    /* Only the monitor thread may use these, once the link has started. */
    struct mesh_list monitor_node;
    uint64_t heartbeat_period, next_heartbeat, heard_at;
    uint64_t closes_at;              /* 0 until the monitor thread has seen it fail */
    struct mesh_map admitted_writes; /* the peer's writes under our leases, by serial number */
};

/* A transport calls this. `size` is that of its own link structure, which is returned zeroed. */
void *mesh_link_new(size_t size, const struct mesh_transport *transport, struct mesh_peer *peer);
/* Takes over the lane, which must come from malloc. */
void mesh_link_add_lane(struct mesh_link *link, struct mesh_lane *lane);

/* Records why the link is slower than it could be. The first note stays. Any thread may call this.
 */
void mesh_link_note(struct mesh_link *link, const char *format, ...) MESH_PRINTF(2);

/* A closed socket does not tell whether the peer's process lives. */
#define MESH_CLOSED_BY_PEER                                                                        \
    "it closed the connection; see whether it still runs, and what it logged"

/* Fails the link and its queued transfers, and asks the monitor thread to close it. Any thread may
 * call this, with or without a lane's lock, but without the peer's. */
void mesh_link_fail(struct mesh_link *link, const char *format, ...) MESH_PRINTF(2);
/* The same, for when we choose to end the link. The other end reports `goodbye` as its reason. */
void mesh_link_fail_with_goodbye(struct mesh_link *link, const char *reason, const char *goodbye);
/* Closes a link that has failed. On return no lane touches memory any more. The caller must hold no
 * lock. */
void mesh_link_close(struct mesh_link *link);
bool mesh_link_is_quiesced(struct mesh_link *link);

/* Delays the transport's `close` until mesh_link_release, for a thread that uses the transport's
 * state outside a lane. Returns false, and needs no release, if the link has failed. */
bool mesh_link_acquire(struct mesh_link *link);
void mesh_link_release(struct mesh_link *link);

/* Registers a region with the transport, and packs the rkey that gives the other end access to it.
 * The caller frees `*packed`. */
bool mesh_link_pack_rkey(struct mesh_link *link, struct mesh_region *region, void **packed,
                         size_t *length, struct mesh_error *error);

/* Starts the lanes on work that the calling thread has just queued. */
void mesh_link_push(struct mesh_link *link, int queue);

/* Makes the progress threads give every lane a turn soon. The caller may hold the peer's lock. */
void mesh_link_notify_lanes(struct mesh_link *link);

void mesh_link_unref(struct mesh_link *link);

static inline struct mesh_link *mesh_link_ref(struct mesh_link *link)
{
    atomic_fetch_add_explicit(&link->refs, 1, memory_order_relaxed);
    return link;
}
