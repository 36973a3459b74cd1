#include "transports/shm/route.h"

#include "transports/shm/copy.h"
#include "transports/shm/gpu.h"

enum {
    /* CMA costs about as much for each piece as the ring does for this many bytes. */
    CMA_PIECE = 4 * MESH_KIB,
    /* For up to this many pieces, CMA still costs less than waking the target. */
    CMA_FEW = 16,
    /* The ring is quicker for pieces below this size, even if CMA can sieve them. */
    SIEVED_PIECE = 512,
    EXPRESS_PIECES = 512,
    RING_EXPRESS_BYTES = 32 * MESH_KIB,

    TINY_BYTES = 4 * MESH_KIB,
    TRIAL_CALLS = 256,
    MAX_TRIAL_LOSSES = 10,
};

#define BURST_PACE (5 * MESH_MICROSECOND)

/* A target that is polling answers a tiny request on the ring sooner than a CMA call returns, but
 * only while it has a core of its own. So during a burst the two are tried in turn, and the quicker
 * one stays. */
static bool ring_is_winning(struct mesh_shm_link *link)
{
    struct mesh_shm_trial *trial = &link->trial;
    unsigned turn = trial->uses_ring ? TRIAL_CALLS : (unsigned)TRIAL_CALLS << trial->losses;
    bool target_sleeps =
        trial->uses_ring &&
        atomic_load_explicit(&link->guard->duplex.ends[MESH_RING_SERVER].wants_doorbell,
                             memory_order_relaxed);
    if (++trial->calls < turn && !target_sleeps)
        return trial->uses_ring;

    uint64_t now = mesh_now(), pace = (now - trial->turn_started_at) / trial->calls;
    if (trial->uses_ring) {
        trial->uses_ring = !target_sleeps && pace < trial->cma_pace;
        trial->losses = trial->uses_ring ? 0 : MESH_MIN(trial->losses + 1, MAX_TRIAL_LOSSES);
    } else {
        trial->uses_ring = pace < BURST_PACE;
        trial->cma_pace = pace;
    }
    trial->turn_started_at = now;
    trial->calls = 0;
    return trial->uses_ring;
}

/* Whether CMA would read the plan in long ranges, as it does half the heads of a KV cache. */
static bool is_worth_sieving(const struct mesh_plan *plan)
{
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        const struct mesh_strided *strided = pair->strided;
        if (!strided || !strided->rank || strided->length < SIEVED_PIECE)
            return false;
        const struct mesh_axis *last = &strided->axes[strided->rank - 1];
        uint64_t gap = (uint64_t)last->strides[MESH_REMOTE] - strided->length;
        if (last->blocks[MESH_REMOTE] || last->count * strided->length < 2 * CMA_PIECE ||
            !mesh_shm_sieves(plan->op, pair, strided->length, gap))
            return false;
    }
    return true;
}

static bool suits_cma(struct mesh_shm_link *link, const struct mesh_plan *plan)
{
    if (!link->pid)
        return false;
    if (plan->fragments > CMA_FEW)
        return plan->bytes / plan->fragments >= CMA_PIECE || is_worth_sieving(plan);
    return plan->bytes > TINY_BYTES || !ring_is_winning(link);
}

int mesh_shm_route(struct mesh_link *link, const struct mesh_plan *plan)
{
    if (plan->involves_gpu && mesh_shm_gpu_can_copy(plan))
        return plan->bytes <= MESH_INLINE_BYTES ? MESH_QUEUE_DEVICE_EXPRESS
                                                : MESH_QUEUE_DEVICE_BULK;
    if (plan->involves_gpu ||
        (!mesh_shm_is_all_mapped(plan) && !suits_cma((struct mesh_shm_link *)link, plan)))
        return plan->bytes <= RING_EXPRESS_BYTES ? MESH_QUEUE_RING_EXPRESS : MESH_QUEUE_RING_BULK;
    bool is_small = plan->bytes <= MESH_INLINE_BYTES && plan->fragments <= EXPRESS_PIECES;
    return is_small ? MESH_QUEUE_EXPRESS : MESH_QUEUE_BULK;
}
