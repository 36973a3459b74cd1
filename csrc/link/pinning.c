#include "link/pinning.h"

#include "link/context.h"
#include "link/peer.h"
#include "link/remotes.h"

void mesh_pinning_begin(struct mesh_pinning *pinning)
{
    struct mesh_peer *peer = pinning->peer;
    struct mesh_pinnings *pinnings = &peer->context->pinnings;
    pthread_mutex_lock(&pinnings->lock);
    mesh_list_append(&pinnings->all, &pinning->node);
    pthread_mutex_unlock(&pinnings->lock);
    if (!pinning->plan)
        return;
    /* A revocation may have come since the transfer left the parked ones. */
    pthread_mutex_lock(&peer->lock);
    for (size_t i = 0; i < pinning->plan->pair_count; i++)
        mesh_remote_answer_revocation(pinning->plan->pairs[i].remote);
    pthread_mutex_unlock(&peer->lock);
}

void mesh_pinning_end(struct mesh_pinning *pinning)
{
    struct mesh_pinnings *pinnings = &pinning->peer->context->pinnings;
    pthread_mutex_lock(&pinnings->lock);
    mesh_list_remove(&pinning->node);
    pthread_mutex_unlock(&pinnings->lock);
}

/* Counts the uses that pinnings make of a peer, a local region or a remote one. */
static unsigned count_uses(struct mesh_pinnings *pinnings, const void *object)
{
    unsigned count = 0;
    pthread_mutex_lock(&pinnings->lock);
    MESH_LIST_EACH(struct mesh_pinning, it, &pinnings->all, node)
    {
        count += it->peer == object || it->region == object;
        for (size_t i = 0; it->plan && i < it->plan->pair_count; i++)
            count += it->plan->pairs[i].local == object || it->plan->pairs[i].remote == object;
    }
    pthread_mutex_unlock(&pinnings->lock);
    return count;
}

bool mesh_pinning_is_for(const struct mesh_peer *peer)
{
    return count_uses(&peer->context->pinnings, peer);
}

bool mesh_pinning_holds(struct mesh_context *context, const struct mesh_region *region)
{
    return count_uses(&context->pinnings, region);
}

unsigned mesh_pinning_count_users(const struct mesh_remote *remote)
{
    return count_uses(&remote->peer->context->pinnings, remote);
}
