/* One run of another agent: the regions it granted us and our transfers with it.
 *
 * Transfers wait in queues, from which the current link's lanes cut slices. While there is no link
 * they are parked, until the agent attaches a new one or gives up.
 *
 * Lock order: a link's `lifecycle`, a lane's locks, the inbox's, the peer's, then leaf locks. */
#pragma once

#include "link/stats.h"
#include "link/transfer.h"

enum {
    MESH_QUEUE_EXPRESS, /* small transfers, which must not wait behind large ones */
    MESH_QUEUE_BULK,
    MESH_QUEUE_CUSTOM, /* this one and those above it are the transport's to define */
    MESH_QUEUE_COUNT = 32,
};

/* The most that a submitting thread copies without letting other threads run. */
#define MESH_INLINE_BYTES (256 * MESH_KIB)

struct mesh_peer {
    atomic_uint refs;
    struct mesh_context *context;
    uint64_t id;
    char *alias;

    atomic_uint waiting;    /* a bit for each queue that holds transfers; written under the lock */
    atomic_uint unattended; /* transfers that somebody awaits without driving them */

    pthread_mutex_t lock;
    struct mesh_link *link;        /* attached and healthy, or null */
    struct mesh_link *newest_link; /* healthy, but perhaps not attached yet; or null */
    struct mesh_list queues[MESH_QUEUE_COUNT], parked;
    struct mesh_list cuda_waiting; /* until a CUDA stream has done its work */
    struct mesh_list outbox[MESH_AM_KINDS];
    struct mesh_map remotes;
    struct mesh_stats stats;
    struct mesh_error *ended; /* why this run's handles are refused for good */
};

struct mesh_peer *mesh_peer_new(struct mesh_context *context, const char *alias);
void mesh_peer_unref(struct mesh_peer *peer);

static inline struct mesh_peer *mesh_peer_ref(struct mesh_peer *peer)
{
    atomic_fetch_add_explicit(&peer->refs, 1, memory_order_relaxed);
    return peer;
}

/* Sends transfers over `link`, whose remotes must be bound by now. Follow it with a resume. */
void mesh_peer_attach(struct mesh_link *link);
/* Parks new transfers from now on, and tells whether the link has finished the earlier ones. */
bool mesh_peer_drain(struct mesh_link *link);
/* Queues the parked transfers. Pins their regions first, which can take long. */
void mesh_peer_resume(struct mesh_peer *peer);
void mesh_peer_fail_parked(struct mesh_peer *peer, const struct mesh_error *error);
/* Refuses all later transfers. Its link must be closed. */
void mesh_peer_end(struct mesh_peer *peer, const struct mesh_error *error);
/* Fails the waiting transfers that need a withdrawn or revoked region. */
void mesh_peer_purge(struct mesh_peer *peer);

/* These need the lock. */
bool mesh_peer_check(struct mesh_peer *peer, const struct mesh_plan *plan,
                     struct mesh_error *error);
/* Queues, parks or finishes the transfer. False: it is parked until its regions are pinned. */
bool mesh_peer_place(struct mesh_peer *peer, struct mesh_transfer *transfer);
void mesh_peer_park(struct mesh_peer *peer, struct mesh_transfer *transfer);
void mesh_peer_dequeue(struct mesh_peer *peer, struct mesh_transfer *transfer);
void mesh_peer_purge_locked(struct mesh_peer *peer);
void mesh_peer_detach(struct mesh_link *link, const struct mesh_error *error);
