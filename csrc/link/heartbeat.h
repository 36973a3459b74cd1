/* Heartbeats prove that an agent is alive, and carry the clock readings that stop late writes.
 *
 * Bytes that a failed write has sent may wait in the buffers of a frozen target. Two rules keep
 * them from landing, and neither needs the clocks to be synchronised:
 *
 * - A write or active message with a deadline carries it in the target's time, and the target drops
 *   it after that time.
 * - A target serves writes only during a permit, which runs from the latest of its own heartbeats
 *   that the initiator has echoed. A link that has failed echoes none. */
#pragma once

#include "base/system.h"

struct mesh_link;

struct mesh_heartbeat {
    uint64_t sent_at;
    uint64_t echo; /* the `sent_at` of the latest heartbeat from the other end, or 0 */
};

/* Part of a link. Once the link has started, only the monitor thread writes to this. */
struct mesh_clocks {
    _Atomic int64_t offset; /* The peer's clock is at least this far ahead of ours. */
    _Atomic uint64_t permit_end;
    bool is_known; /* whether `offset` has been measured; guarded by the peer's lock */
    uint64_t sampled_at, heard, echoed;
    uint64_t own_heard; /* the `sent_at` of our latest heartbeat that the peer has echoed */
};

/* Call this before the monitor thread has the link. */
void mesh_heartbeat_start(struct mesh_link *link);
void mesh_heartbeat_send(struct mesh_link *link);
void mesh_heartbeat_receive(struct mesh_link *link, struct mesh_heartbeat heartbeat);

/* Returns a time that the peer's clock will have reached by our time `at`. The offset must be
 * known. It is once an rkey has been unpacked, since the first heartbeat precedes every packed
 * rkey. */
static inline uint64_t mesh_clocks_convert(struct mesh_clocks *clocks, uint64_t at)
{
    if (at == MESH_NEVER)
        return MESH_NEVER;
    int64_t there = (int64_t)(at + (uint64_t)atomic_load(&clocks->offset));
    return (uint64_t)MESH_MAX(there, 0);
}
