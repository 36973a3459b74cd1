#include "transports/rdma/rdma.h"

#include <stdio.h>

#include "bytestream/client.h"
#include "bytestream/server.h"
#include "link/peer.h"
#include "transports/rdma/bounce.h"
#include "transports/rdma/lane.h"
#include "transports/rdma/memory.h"
#include "transports/rdma/pipe.h"

enum {
    EXPRESS_BYTES = 64 * MESH_KIB,
    /* Up to this size a transfer uses only the NICs on its memory's NUMA node. A larger one uses
     * all. */
    NEAR_BYTES = 16 * MESH_MIB,
    QUEUE_STAGED_EXPRESS = MESH_QUEUE_CUSTOM,
    QUEUE_STAGED_BULK,
    FIRST_RAIL_QUEUE,
    FIRST_NUMA_QUEUE = FIRST_RAIL_QUEUE + MESH_RDMA_MAX_RAILS,
    NUMA_QUEUES = MESH_QUEUE_COUNT - FIRST_NUMA_QUEUE,
    STAGED_SLICE_PIECES = 512,
    STAGED_SLICES_IN_FLIGHT = 64,
};

_Static_assert((int)MESH_RDMA_BOUNCE_BYTES <= EXPRESS_BYTES, "only the express lane can bounce");

static uint32_t bit_of_node(int node)
{
    return node >= 0 && node < NUMA_QUEUES ? 1u << node : 0;
}

static enum mesh_rdma_access_path access_path_of(const struct mesh_rdma_link *link,
                                                 const struct mesh_plan *plan)
{
    enum mesh_rdma_access_path access_path = MESH_RDMA_HOST;
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        access_path = MESH_MAX(access_path, mesh_rdma_access_path_of(link, pair->local));
        access_path =
            MESH_MAX(access_path, ((struct mesh_rdma_rkey *)pair->remote->rkey)->access_path);
    }
    return access_path;
}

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
        if (mesh_rdma_access_path_of(link, region) == MESH_RDMA_STAGED)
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
        mesh_rdma_note_staging(link, region);
    return region;
}

static const char *gpu_path(struct mesh_link *link, const struct mesh_plan *plan, int queue)
{
    if (queue == QUEUE_STAGED_EXPRESS || queue == QUEUE_STAGED_BULK)
        return NULL;
    return access_path_of((struct mesh_rdma_link *)link, plan) == MESH_RDMA_DMA_BUF ? "dma-buf"
                                                                                    : "peer-memory";
}

/* Traffic between a GPU and a distant NIC crosses the CPU's root complex, at a fraction of the
 * speed. So where one rail is the nearest, that alone is used. */
static int queue_near_gpu(const struct mesh_rdma_link *link, struct mesh_region *region)
{
    int queue = MESH_QUEUE_BULK;
    unsigned best = 0;
    for (unsigned rail = 0; rail < link->rail_count; rail++) {
        unsigned closeness = mesh_rdma_memh_of(region, link->rails[rail].device)->closeness;
        if (closeness >= best)
            queue = closeness > best ? FIRST_RAIL_QUEUE + (int)rail : MESH_QUEUE_BULK;
        best = MESH_MAX(best, closeness);
    }
    return queue;
}

static int route(struct mesh_link *base, const struct mesh_plan *plan)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    if (link->can_stage && is_staged(link, plan))
        return plan->bytes <= EXPRESS_BYTES ? QUEUE_STAGED_EXPRESS : QUEUE_STAGED_BULK;
    if (plan->bytes <= EXPRESS_BYTES)
        return MESH_QUEUE_EXPRESS;
    if (plan->pieces->pair->local->gpu)
        return queue_near_gpu(link, plan->pieces->pair->local);
    int node = mesh_rdma_memh_of(plan->pieces->pair->local, link->rails->device)->numa_node;
    bool has_near_rail = link->numa_nodes & bit_of_node(node);
    return has_near_rail && plan->bytes <= NEAR_BYTES ? FIRST_NUMA_QUEUE + node : MESH_QUEUE_BULK;
}

static bool prepare(struct mesh_link *base, const struct mesh_plan *plan, struct mesh_error *error)
{
    if (mesh_rdma_uses_bounce(plan))
        return mesh_rdma_bounce_open((struct mesh_rdma_link *)base, error);
    for (size_t i = 0; i < plan->pair_count; i++)
        if (!mesh_rdma_register(base, plan->pairs[i].local, error))
            return false;
    return true;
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
    return !link->can_stage && is_prepared(link, plan) && is_staged(link, plan);
}

static bool is_ready(struct mesh_link *base, const struct mesh_plan *plan)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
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
    while (index < link->rail_count && link->rails[index].device != pair->device)
        index++;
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
        link->numa_nodes |= bit_of_node(numa_node);
    }
    struct mesh_lane *lane = mesh_rdma_lane(pair, index);
    lane->queues = 1u << MESH_QUEUE_BULK | bit_of_node(numa_node) << FIRST_NUMA_QUEUE |
                   1u << (FIRST_RAIL_QUEUE + index) |
                   (base->lane_count ? 0 : 1u << MESH_QUEUE_EXPRESS);
    lane->thread_index = index;
    mesh_link_add_lane(base, lane);
    return true;
}

bool mesh_rdma_link_add_pipe(struct mesh_link *link, struct mesh_rdma_queue_pair *pair,
                             bool is_client, uint32_t message_bytes, struct mesh_error *error)
{
    struct mesh_pipe *pipe = mesh_rdma_pipe(pair, message_bytes, error);
    if (!pipe)
        return false;
    struct mesh_lane *lane = is_client ? mesh_bytestream_client(pipe, STAGED_SLICE_PIECES, error)
                                       : mesh_bytestream_server(pipe, error);
    if (!lane)
        return false;
    if (is_client) {
        lane->queues = 1u << QUEUE_STAGED_EXPRESS | 1u << QUEUE_STAGED_BULK;
        lane->by_caller = true;
        lane->depth = STAGED_SLICES_IN_FLIGHT;
        lane->slice_bytes = MESH_MIB;
        lane->window = 4 * MESH_MIB;
        ((struct mesh_rdma_link *)link)->can_stage = true;
    }
    mesh_link_add_lane(link, lane);
    return true;
}
