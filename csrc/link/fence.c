#include "link/fence.h"

#include <stdlib.h>

#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

struct release {
    struct mesh_list node;
    uint64_t region, fence;
};

static void send_due(struct mesh_link *link)
{
    uint64_t passed = UINT64_MAX;
    for (unsigned i = 0; i < link->lane_count; i++)
        if (link->lanes[i]->needs_fences)
            passed = MESH_MIN(passed, link->lanes[i]->fence_passed);
    for (struct mesh_fence_hold *hold = link->fences.holds; hold; hold = hold->next)
        passed = MESH_MIN(passed, hold->fence);
    MESH_LIST_EACH(struct release, release, &link->fences.releases, node)
    {
        if (release->fence > passed)
            break;
        mesh_control_send(&link->control, MESH_FRAME_RELEASED, &release->region,
                          sizeof release->region);
        mesh_list_remove(&release->node);
        free(release);
    }
}

void mesh_fence_release(struct mesh_link *link, uint64_t region)
{
    struct release *release = mesh_alloc_zeroed(sizeof *release);
    *release = (struct release){.region = region, .fence = ++link->fences.asked};
    mesh_list_append(&link->fences.releases, &release->node);
    for (unsigned i = 0; i < link->lane_count; i++)
        if (link->lanes[i]->needs_fences)
            mesh_progress_notify(&link->lanes[i]->pollable);
    send_due(link);
}

void mesh_fence_hold(struct mesh_link *link, struct mesh_fence_hold *hold)
{
    *hold = (struct mesh_fence_hold){link->fences.holds, link->fences.asked};
    link->fences.holds = hold;
}

void mesh_fence_end_hold(struct mesh_link *link, struct mesh_fence_hold *hold)
{
    struct mesh_fence_hold **place = &link->fences.holds;
    while (*place != hold)
        place = &(*place)->next;
    *place = hold->next;
    if (!atomic_load(&link->failed))
        send_due(link);
}

void mesh_fence_pass(struct mesh_lane *lane, uint64_t number)
{
    pthread_mutex_lock(&lane->link->peer->lock);
    lane->fence_passed = number;
    send_due(lane->link);
    pthread_mutex_unlock(&lane->link->peer->lock);
}
