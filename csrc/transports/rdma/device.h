/* An open RDMA device, shared by one agent's links. It lives as long as any memory handle or lane
 * on it. */
#pragma once

#include <infiniband/verbs.h>

#include "base/system.h"

enum { MESH_RDMA_LARGEST_MTU = 4096 };

/* A page that is registered on every device, for traffic that is not the user's. Peers read it to
 * prove that a rail works, and our own probe and flush reads land in it. Its bytes mean nothing. */
struct mesh_rdma_scratch {
    uint8_t sink[MESH_RDMA_LARGEST_MTU];
};

/* Which registered host memory a NIC may pin. These are the values of MESHRDMA_PIN. */
enum mesh_rdma_pins { MESH_RDMA_PINS_PRIVATE, MESH_RDMA_PINS_ALL, MESH_RDMA_PINS_NONE };

struct mesh_rdma_device {
    atomic_uint refs;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    bool has_odp; /* on-demand paging, for reads and writes on reliable connections */
    enum mesh_rdma_pins pins;
    struct mesh_rdma_scratch *scratch;
    struct ibv_mr *scratch_mr;
};

/* Free the result with ibv_free_device_list. It is null on a kernel without RDMA. */
struct ibv_device **mesh_rdma_list_devices(int *count);

struct mesh_rdma_device *mesh_rdma_device_open(const char *name, enum mesh_rdma_pins pins,
                                               struct mesh_error *error);
void mesh_rdma_device_unref(struct mesh_rdma_device *device);

static inline struct mesh_rdma_device *mesh_rdma_device_ref(struct mesh_rdma_device *device)
{
    atomic_fetch_add(&device->refs, 1);
    return device;
}

static inline const char *mesh_rdma_device_name(const struct mesh_rdma_device *device)
{
    return ibv_get_device_name(device->context->device);
}

/* Reports a failed verbs call, naming the device. */
bool mesh_rdma_fail(struct mesh_error *error, const struct mesh_rdma_device *device,
                    const char *call, int code);

/* Reports a failed ibv_reg_mr, with the memlock limit and its remedy if that may be the cause. */
bool mesh_rdma_fail_to_register(struct mesh_error *error, const struct mesh_rdma_device *device,
                                const char *what, uint64_t bytes, int code);

/* The most that one MR may cover. A larger region is registered as several, which are called
 * chunks. */
static inline uint64_t mesh_rdma_chunk_bytes(const struct mesh_rdma_device *device)
{
    return MESH_MIN(device->limits.max_mr_size, UINT64_C(1) << 62);
}
