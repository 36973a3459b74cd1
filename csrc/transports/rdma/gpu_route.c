#include "transports/rdma/gpu_route.h"

#include <string.h>

#include "link/peer.h"
#include "transports/rdma/affinity.h"
#include "transports/rdma/bounce.h"
#include "transports/rdma/gpu.h"
#include "transports/rdma/memory.h"

enum {
    /* Up to these sizes a transfer keeps to one rail. Each further rail costs an unregistered
     * tensor one more registration. */
    ONE_RAIL_BYTES = 64 * MESH_KIB,
    ONE_RAIL_UNREGISTERED_BYTES = 4 * MESH_MIB,
};

/* Copying this much costs less than an export and a registration do. */
static bool is_small_and_unregistered(const struct mesh_plan *plan)
{
    return plan->has_temporary_region && plan->bytes <= MESH_RDMA_BOUNCE_BYTES;
}

/* A rail is only as close to several GPUs as it is to the farthest. */
static void narrow(struct mesh_rdma_closeness *all, const struct mesh_rdma_closeness *one)
{
    for (unsigned rail = 0; one && rail < MESH_RDMA_MAX_RAILS; rail++)
        all->of_rail[rail] = MESH_MIN(all->of_rail[rail], one->of_rail[rail]);
}

uint32_t mesh_rdma_gpu_rails(struct mesh_rdma_link *link, const struct mesh_plan *plan)
{
    uint32_t usable = mesh_rdma_all_rails(link);
    bool bounces = mesh_rdma_uses_bounce(plan);
    if (bounces) {
        struct mesh_rdma_bounce *bounce = atomic_load(&link->bounce);
        usable = bounce && mesh_rdma_refusing_rails(link, bounce->region) ? 0 : 1;
    } else if (is_small_and_unregistered(plan)) {
        return 0;
    }
    struct mesh_rdma_closeness here, there;
    memset(&here, UINT8_MAX, sizeof here);
    there = here;
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        const struct mesh_rdma_rkey *rkey = (const struct mesh_rdma_rkey *)pair->remote->rkey;
        if (!pair->remote->access)
            continue; /* It has no pieces, and no rkey of ours. */
        usable &= rkey->reaching_rails;
        if (!bounces)
            usable &= ~mesh_rdma_refusing_rails(link, pair->local);
        narrow(&here, atomic_load(&link->closeness_of_gpu[pair->local->gpu]));
        narrow(&there, pair->remote->is_on_gpu ? &rkey->closeness : NULL);
    }
    bool reads = plan->op == MESH_READ;
    uint32_t rails = mesh_rdma_choose_rails(usable, link->cross_rails, reads ? &there : &here,
                                            reads ? &here : &there);
    uint64_t least = plan->has_temporary_region ? ONE_RAIL_UNREGISTERED_BYTES : ONE_RAIL_BYTES;
    return plan->bytes > least ? rails : rails & -rails;
}

static bool is_registered_on(struct mesh_rdma_link *link, const struct mesh_plan *plan,
                             uint32_t rails)
{
    for (size_t i = 0; i < plan->pair_count; i++)
        if (mesh_rdma_reaching_rails(link, plan->pairs[i].local, rails) != rails)
            return false;
    return true;
}

bool mesh_rdma_gpu_is_prepared(struct mesh_rdma_link *link, const struct mesh_plan *plan)
{
    for (uint32_t gpus = plan->gpus; gpus; gpus &= gpus - 1)
        if (!atomic_load(&link->closeness_of_gpu[__builtin_ctz(gpus)]))
            return false;
    uint32_t rails = mesh_rdma_gpu_rails(link, plan);
    if (mesh_rdma_uses_bounce(plan))
        return !rails || atomic_load(&link->bounce);
    return is_registered_on(link, plan, rails);
}

/* An rkey may be dropped whenever the peer's lock is not held. Returns false if the plan has lost
 * one, or this link. */
static bool lock_and_choose(struct mesh_rdma_link *link, const struct mesh_plan *plan,
                            uint32_t *rails)
{
    struct mesh_peer *peer = link->link.peer;
    pthread_mutex_lock(&peer->lock);
    bool is_current =
        peer->link == &link->link && mesh_peer_check(peer, plan, &(struct mesh_error){0});
    if (is_current)
        *rails = mesh_rdma_gpu_rails(link, plan);
    pthread_mutex_unlock(&peer->lock);
    return is_current;
}

bool mesh_rdma_gpu_prepare(struct mesh_rdma_link *link, const struct mesh_plan *plan,
                           struct mesh_error *error)
{
    for (uint32_t gpus = plan->gpus; gpus; gpus &= gpus - 1)
        if (!mesh_rdma_gpu_closeness(link, (unsigned)__builtin_ctz(gpus), error))
            return false;
    uint32_t rails;
    /* A NIC that refuses drops out of the choice, so this ends. */
    for (;;) {
        if (!lock_and_choose(link, plan, &rails))
            return true; /* The caller fails the transfer, or keeps it for the next link. */
        if (mesh_rdma_uses_bounce(plan))
            return !rails || mesh_rdma_bounce_open(link, error);
        if (is_registered_on(link, plan, rails))
            break;
        for (size_t i = 0; i < plan->pair_count; i++)
            mesh_rdma_register_on(link, plan->pairs[i].local, rails);
    }
    for (size_t i = 0; i < plan->pair_count; i++)
        mesh_rdma_note_refusal(link, plan->pairs[i].local, !rails);
    return true;
}

void mesh_rdma_gpu_note_staging(struct mesh_rdma_link *link, const struct mesh_plan *plan)
{
    if (is_small_and_unregistered(plan) || atomic_load(&link->link.note))
        return;
    for (size_t i = 0; i < plan->pair_count; i++)
        mesh_rdma_note_refusal(link, plan->pairs[i].local, true);
    /* The first note stays, and the peer's refusals have been noted already. */
    mesh_link_note(&link->link, MESH_RDMA_STAGING_NOTE "no NIC is near all the GPUs of one "
                                                       "transfer; make one transfer for each GPU");
}
