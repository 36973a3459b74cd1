/* A peer is one run of another agent. It holds the remote regions that we have access to, and our
 * transfers with that agent.
 *
 * Transfers wait in the peer's queues, from which the current link's lanes cut slices. The
 * transport chooses the queue, and each lane serves some of the queues. While there is no link,
 * transfers are parked until the agent attaches a new one or gives up. link.h has the lock
 * order. */
#pragma once

#include "link/queue.h"
#include "link/stats.h"
#include "link/transfer.h"

enum {
    MESH_QUEUE_EXPRESS, /* small transfers, which must not wait behind large ones */
    MESH_QUEUE_BULK,
    MESH_QUEUE_CUSTOM, /* The transport defines this queue and those above it. */
    MESH_QUEUE_COUNT = 32,
};

/* The most bytes that a submitting thread copies without releasing the GIL. */
#define MESH_INLINE_BYTES (256 * MESH_KIB)

struct mesh_peer {
    atomic_uint refs;
    struct mesh_context *context;
    uint64_t id;
    char *alias;

    atomic_uint waiting; /* a bit for each queue that holds transfers; written under the lock */
    /* the number of transfers that somebody awaits without driving their lanes */
    atomic_uint unattended;
    atomic_uint sleepers[MESH_QUEUE_COUNT]; /* the threads that sleep on each queue's transfers */

    pthread_mutex_t lock;
    struct mesh_link *link;        /* the attached link, if it has not failed; or null */
    struct mesh_link *newest_link; /* the same, but it may be started and not yet attached */
    struct mesh_queue queues[MESH_QUEUE_COUNT];
    struct mesh_list parked;
    struct mesh_list cuda_waiting;   /* transfers that wait for the work on a CUDA stream */
    struct mesh_list answer_waiting; /* transfers that have asked about a lease or a remap */
    struct mesh_map leased; /* the transfers that have asked about their lease, by serial number */
    struct mesh_map remap_checks; /* the same for remap_check.h */
    uint64_t last_question;       /* the serial number of the latest of either kind */
    struct mesh_list outbox[MESH_AM_KINDS];
    struct mesh_map remotes;
    struct mesh_counts counts;
    struct mesh_error *ended; /* why this peer's handles are refused for good, or null */
};

struct mesh_peer *mesh_peer_new(struct mesh_context *context, const char *alias);
void mesh_peer_unref(struct mesh_peer *peer);

static inline struct mesh_peer *mesh_peer_ref(struct mesh_peer *peer)
{
    atomic_fetch_add_explicit(&peer->refs, 1, memory_order_relaxed);
    return peer;
}

/* Makes `link` carry our transfers to the peer. The rkeys of the remote regions must have been
 * unpacked by now. Follow this with mesh_peer_resume. */
void mesh_peer_attach(struct mesh_link *link);
/* Parks new transfers from now on, and tells whether the link has finished the earlier ones. */
bool mesh_peer_drain(struct mesh_link *link);
/* Queues the parked transfers. It first prepares their memory, which can take long. */
void mesh_peer_resume(struct mesh_peer *peer);
void mesh_peer_fail_parked(struct mesh_peer *peer, const struct mesh_error *error);
/* Refuses all later transfers. The peer's link must be closed. */
void mesh_peer_end(struct mesh_peer *peer, const struct mesh_error *error);
/* Fails the waiting transfers that need a withdrawn or revoked region. */
void mesh_peer_purge(struct mesh_peer *peer);

/* The rest need the peer's lock. This one fails if the peer or a region of the plan has ended. */
bool mesh_peer_check(struct mesh_peer *peer, const struct mesh_plan *plan,
                     struct mesh_error *error);
/* Queues, parks, announces or finishes the transfer. Returns false if it is parked only because its
 * memory is not prepared. The caller must then drop the lock and call mesh_peer_resume. */
bool mesh_peer_place(struct mesh_peer *peer, struct mesh_transfer *transfer);
/* The transfer must have pieces, and its memory must be ready for the attached link. */
void mesh_peer_enqueue(struct mesh_peer *peer, struct mesh_transfer *transfer);
void mesh_peer_park(struct mesh_peer *peer, struct mesh_transfer *transfer);
void mesh_peer_dequeue(struct mesh_peer *peer, struct mesh_transfer *transfer);
void mesh_peer_purge_locked(struct mesh_peer *peer);
/* Takes a failed link away from its peer, and fails the queued transfers. */
void mesh_peer_detach(struct mesh_link *link, const struct mesh_error *error);
