#include "transports/rdma/rdma.h"

#include <stdio.h>
#include <string.h>

#include "bytestream/client.h"
#include "bytestream/server.h"
#include "link/peer.h"
#include "link/pinning.h"
#include "transports/rdma/bounce.h"
#include "transports/rdma/gpu_route.h"
#include "transports/rdma/lane.h"
#include "transports/rdma/memory.h"
#include "transports/rdma/pipe.h"
#include "transports/rdma/queues.h"

enum {
    EXPRESS_BYTES = 64 * MESH_KIB,
    /* Up to this size a transfer uses only the NICs on its memory's NUMA node. A larger one uses
     * all. */
    NEAR_BYTES = 16 * MESH_MIB,
    STAGED_SLICE_PIECES = 512,
    STAGED_SLICES_IN_FLIGHT = 64,
};

_Static_assert((int)MESH_RDMA_BOUNCE_BYTES <= EXPRESS_BYTES, "only the express lane can bounce");

static bool has_staged_remote(const struct mesh_plan *plan)
{
    for (size_t i = 0; i < plan->pair_count; i++) {
        const struct mesh_remote *remote = plan->pairs[i].remote;
        if (remote->access &&
            ((struct mesh_rdma_rkey *)remote->rkey)->access_path == MESH_RDMA_STAGED)
            return true;
    }
    return false;
}

/* Returns a prepared plan's first local region that the NICs cannot reach, or null. */
static struct mesh_region *staged_local(struct mesh_rdma_link *link, const struct mesh_plan *plan)
{
    bool bounces = mesh_rdma_uses_bounce(plan);
    for (size_t i = 0; i < (bounces ? 1 : plan->pair_count); i++) {
        struct mesh_region *region =
            bounces ? atomic_load(&link->bounce)->region : plan->pairs[i].local;
        if (mesh_rdma_refusing_rails(link, region))
            return region;
    }
    return NULL;
}

static bool is_staged(struct mesh_rdma_link *link, const struct mesh_plan *plan)
{
    if (has_staged_remote(plan))
        return true;
    struct mesh_region *region = staged_local(link, plan);
    if (region)
        mesh_rdma_note_refusal(link, region, true);
    return region;
}

static const char *gpu_path(struct mesh_link *base, const struct mesh_plan *plan, int queue)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    if (queue == MESH_RDMA_QUEUE_STAGED_EXPRESS || queue == MESH_RDMA_QUEUE_STAGED_BULK)
        return NULL;
    uint32_t rails = mesh_rdma_gpu_rails(link, plan);
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        const struct mesh_rdma_rkey *rkey = (struct mesh_rdma_rkey *)pair->remote->rkey;
        if ((pair->remote->access && rkey->access_path == MESH_RDMA_PEER_MEMORY) ||
            (pair->local->gpu &&
             mesh_rdma_access_path_of(link, pair->local, rails) == MESH_RDMA_PEER_MEMORY))
            return "peer-memory";
    }
    return "dma-buf";
}

static uint32_t rails_of_host_memory(const struct mesh_rdma_link *link,
                                     const struct mesh_plan *plan)
{
    uint32_t all = mesh_rdma_all_rails(link) & ~link->cross_rails, near = 0;
    int node = mesh_rdma_memh_of(plan->pieces->pair->local, link->rails->device)->numa_node;
    MESH_RDMA_EACH_RAIL (rail, all)
        near |= (uint32_t)(node >= 0 && link->rails[rail].numa_node == node) << rail;
    return near && plan->bytes <= NEAR_BYTES ? near : all;
}

static int route(struct mesh_link *base, const struct mesh_plan *plan)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    bool is_express = plan->bytes <= EXPRESS_BYTES;
    if (plan->involves_gpu) {
        uint32_t rails = mesh_rdma_gpu_rails(link, plan);
        if (rails)
            return is_express && rails & 1 ? MESH_QUEUE_EXPRESS : mesh_rdma_queue_of(link, rails);
        mesh_rdma_gpu_note_staging(link, plan);
    } else if (!link->can_stage || !is_staged(link, plan)) {
        return is_express ? MESH_QUEUE_EXPRESS
                          : mesh_rdma_queue_of(link, rails_of_host_memory(link, plan));
    }
    return is_express ? MESH_RDMA_QUEUE_STAGED_EXPRESS : MESH_RDMA_QUEUE_STAGED_BULK;
}

static bool pin(struct mesh_link *base, const struct mesh_plan *plan, struct mesh_error *error)
{
    if (plan->involves_gpu)
        return mesh_rdma_gpu_prepare((struct mesh_rdma_link *)base, plan, error);
    if (mesh_rdma_uses_bounce(plan))
        return mesh_rdma_bounce_open((struct mesh_rdma_link *)base, error);
    for (size_t i = 0; i < plan->pair_count; i++)
        if (!mesh_rdma_register(base, plan->pairs[i].local, error))
            return false;
    return true;
}

static bool prepare(struct mesh_link *link, const struct mesh_plan *plan, struct mesh_error *error)
{
    struct mesh_pinning pinning = {.peer = link->peer, .plan = plan};
    mesh_pinning_begin(&pinning);
    bool ok = pin(link, plan, error);
    mesh_pinning_end(&pinning);
    return ok;
}

static bool is_prepared(struct mesh_rdma_link *link, const struct mesh_plan *plan)
{
    if (mesh_rdma_uses_bounce(plan))
        return atomic_load(&link->bounce);
    for (size_t i = 0; i < plan->pair_count; i++)
        for (unsigned rail = 0; rail < link->rail_count; rail++)
            if (!mesh_rdma_memh_of(plan->pairs[i].local, link->rails[rail].device))
                return false;
    return true;
}

static bool needs_staging(struct mesh_link *base, const struct mesh_plan *plan)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    if (plan->involves_gpu)
        return !link->can_stage && !mesh_rdma_gpu_rails(link, plan);
    return !link->can_stage && is_prepared(link, plan) && is_staged(link, plan);
}

static bool is_ready(struct mesh_link *base, const struct mesh_plan *plan)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    if (plan->involves_gpu)
        return mesh_rdma_gpu_is_prepared(link, plan) && !needs_staging(base, plan);
    if (has_staged_remote(plan)) /* Then the local memory need not be pinned. */
        return link->can_stage;
    return is_prepared(link, plan) && (link->can_stage || !staged_local(link, plan));
}

static void close_link(struct mesh_link *base)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    mesh_rdma_bounce_close(link);
    for (unsigned rail = 0; rail < link->rail_count; rail++)
        mesh_rdma_device_unref(link->rails[rail].device);
}

struct mesh_link *mesh_rdma_link_new(struct mesh_peer *peer)
{
    static const struct mesh_transport rdma = {
        .route = route,
        .gpu_path = gpu_path,
        .register_memory = mesh_rdma_register,
        .prepare = prepare,
        .is_ready = is_ready,
        .needs_staging = needs_staging,
        .pack_rkey = mesh_rdma_pack_rkey,
        .unpack_rkey = mesh_rdma_unpack_rkey,
        .close = close_link,
    };
    return mesh_link_new(sizeof(struct mesh_rdma_link), &rdma, peer);
}

bool mesh_rdma_link_add(struct mesh_link *base, struct mesh_rdma_queue_pair *pair, int numa_node,
                        const char *remote_name, struct mesh_error *error)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    unsigned index = 0;
    bool shares_a_nic = false;
    for (; index < link->rail_count; index++) {
        bool is_here = link->rails[index].device == pair->device;
        bool is_there = !strcmp(link->rails[index].remote_name, remote_name);
        if (is_here && is_there)
            break;
        shares_a_nic |= is_here || is_there;
    }
    if (index == MESH_RDMA_MAX_RAILS || base->lane_count == MESH_MAX_LANES) {
        mesh_rdma_queue_pair_close(pair);
        return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE,
                         "a link takes at most %d rails and %d queue pairs", MESH_RDMA_MAX_RAILS,
                         MESH_MAX_LANES);
    }
    if (index == link->rail_count) {
        struct mesh_rdma_rail *rail = &link->rails[link->rail_count++];
        rail->device = mesh_rdma_device_ref(pair->device);
        rail->remote_chunk_bytes = pair->there.chunk_bytes;
        snprintf(rail->label, sizeof rail->label, "%s to %s", mesh_rdma_device_name(pair->device),
                 remote_name);
        snprintf(rail->remote_name, sizeof rail->remote_name, "%s", remote_name);
        rail->numa_node = numa_node;
        link->cross_rails |= (uint32_t)shares_a_nic << index;
    }
    struct mesh_lane *lane = mesh_rdma_lane(pair, index);
    bool is_cross = link->cross_rails >> index & 1;
    lane->queues = 1u << (MESH_RDMA_FIRST_RAIL_QUEUE + index) |
                   (is_cross ? 0 : 1u << MESH_RDMA_QUEUE_ALL) |
                   (base->lane_count ? 0 : 1u << MESH_QUEUE_EXPRESS);
    lane->is_striped = is_cross; /* It may come to share a queue with another cross rail. */
    lane->thread_index = index;
    mesh_link_add_lane(base, lane);
    return true;
}

bool mesh_rdma_link_add_pipe(struct mesh_link *link, struct mesh_rdma_queue_pair *pair,
                             bool is_client, uint32_t message_bytes, struct mesh_error *error)
{
    struct mesh_pipe *pipe = mesh_rdma_pipe(link, pair, message_bytes, error);
    if (!pipe)
        return false;
    struct mesh_lane *lane = is_client ? mesh_bytestream_client(pipe, STAGED_SLICE_PIECES, error)
                                       : mesh_bytestream_server(pipe, error);
    if (!lane)
        return false;
    if (is_client) {
        lane->queues = 1u << MESH_RDMA_QUEUE_STAGED_EXPRESS | 1u << MESH_RDMA_QUEUE_STAGED_BULK;
        lane->by_caller = true;
        lane->depth = STAGED_SLICES_IN_FLIGHT;
        lane->slice_bytes = MESH_MIB;
        lane->window = 4 * MESH_MIB;
        ((struct mesh_rdma_link *)link)->can_stage = true;
    }
    mesh_link_add_lane(link, lane);
    return true;
}
