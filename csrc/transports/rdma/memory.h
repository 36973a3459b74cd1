/* Registers regions with a link's NICs, and packs and unpacks the rkeys that give access to
 * them. */
#pragma once

#include "transports/rdma/link.h"
#include "transports/rdma/memh.h"

#define MESH_RDMA_STAGING_NOTE "the CPU copies some memory through bounce buffers, because "

/* The unpacked rkey of a peer's region, with the NIC's keys for each rail. */
struct mesh_rdma_rkey {
    struct mesh_rkey rkey;
    uint64_t address;
    enum mesh_rdma_access_path access_path;
    uint32_t reaching_rails; /* those that have keys; for host memory, all or none */
    struct mesh_rdma_closeness closeness;
    struct {
        uint64_t chunk_bytes;
        const uint32_t *rkeys;
    } rails[MESH_RDMA_MAX_RAILS];
    uint32_t keys[];
};

/* These three are operations of `struct mesh_transport`. */
bool mesh_rdma_register(struct mesh_link *link, struct mesh_region *region,
                        struct mesh_error *error);
void *mesh_rdma_pack_rkey(struct mesh_link *link, struct mesh_region *region, size_t *length);
struct mesh_rkey *mesh_rdma_unpack_rkey(struct mesh_link *link, const struct mesh_remote *remote,
                                        const void *packed, size_t length,
                                        struct mesh_error *error);

/* Gives the region a handle on each of those rails' NICs. A NIC that refuses gets a staged one. */
void mesh_rdma_register_on(struct mesh_rdma_link *link, struct mesh_region *region, uint32_t rails);

/* These two return the rails whose NICs have taken the region, and those that have refused it. */
uint32_t mesh_rdma_reaching_rails(const struct mesh_rdma_link *link, struct mesh_region *region,
                                  uint32_t among);
uint32_t mesh_rdma_refusing_rails(const struct mesh_rdma_link *link, struct mesh_region *region);

/* Returns the worst access path over those rails. The region must have a handle on each. */
enum mesh_rdma_access_path mesh_rdma_access_path_of(const struct mesh_rdma_link *link,
                                                    struct mesh_region *region, uint32_t rails);

/* If a NIC of the link has refused the region, puts the reason in the link's note and returns it.
 * Otherwise it returns an empty string. */
const char *mesh_rdma_note_refusal(struct mesh_rdma_link *link, struct mesh_region *region,
                                   bool is_staged);
