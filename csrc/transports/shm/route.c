/* Chooses among the three ways for each transfer. */
#include "link/peer.h"
#include "transports/shm/shm.h"

enum {
    /* process_vm_readv pays for each piece about what the ring pays for this many bytes, */
    CROSS_COPY_PIECE = 4 * MESH_KIB,
    /* but for a few pieces that is less than waking the target. */
    CROSS_COPY_FEW = 16,
    EXPRESS_PIECES = 512,
    RING_EXPRESS_BYTES = 32 * MESH_KIB,

    TINY_BYTES = 4 * MESH_KIB,
    RACE_CALLS = 256,
    MAX_RACE_LOSSES = 10,
};

#define BURST_PACE (5 * MESH_MICROSECOND)

/* A target that is polling answers a tiny request sooner than the system call returns, but only
 * while it has a core of its own. So in a burst the two take turns, and the quicker one stays. */
static bool ring_is_winning(struct mesh_shm_link *link)
{
    struct mesh_shm_race *race = &link->race;
    unsigned turn = race->uses_ring ? RACE_CALLS : (unsigned)RACE_CALLS << race->losses;
    bool target_rests =
        race->uses_ring &&
        atomic_load_explicit(&link->gate->duplex.ends[MESH_RING_SERVER].wants_doorbell,
                             memory_order_relaxed);
    if (++race->calls < turn && !target_rests)
        return race->uses_ring;

    uint64_t now = mesh_now(), pace = (now - race->turn_started_at) / race->calls;
    if (race->uses_ring) {
        race->uses_ring = !target_rests && pace < race->cross_copy_pace;
        race->losses = race->uses_ring ? 0 : MESH_MIN(race->losses + 1, MAX_RACE_LOSSES);
    } else {
        race->uses_ring = pace < BURST_PACE;
        race->cross_copy_pace = pace;
    }
    race->turn_started_at = now;
    race->calls = 0;
    return race->uses_ring;
}

static bool suits_cross_copy(struct mesh_shm_link *link, const struct mesh_plan *plan)
{
    if (!link->pid)
        return false;
    if (plan->fragments > CROSS_COPY_FEW)
        return plan->bytes / plan->fragments >= CROSS_COPY_PIECE;
    return plan->bytes > TINY_BYTES || !ring_is_winning(link);
}

int mesh_shm_route(struct mesh_link *link, const struct mesh_plan *plan)
{
    if (plan->involves_gpu && mesh_device_can_copy(plan))
        return plan->bytes <= MESH_INLINE_BYTES ? MESH_QUEUE_DEVICE_EXPRESS
                                                : MESH_QUEUE_DEVICE_BULK;
    if (plan->involves_gpu ||
        (!mesh_shm_is_all_mapped(plan) && !suits_cross_copy((struct mesh_shm_link *)link, plan)))
        return plan->bytes <= RING_EXPRESS_BYTES ? MESH_QUEUE_RING_EXPRESS : MESH_QUEUE_RING_BULK;
    bool is_small = plan->bytes <= MESH_INLINE_BYTES && plan->fragments <= EXPRESS_PIECES;
    return is_small ? MESH_QUEUE_EXPRESS : MESH_QUEUE_BULK;
}
