/* Registers regions with a link's NICs, and packs and unpacks the rkeys that give access to
 * them. */
#pragma once

#include "transports/rdma/link.h"
#include "transports/rdma/memh.h"

/* The unpacked rkey of a peer's region, with the NIC's keys for each rail. */
struct mesh_rdma_rkey {
    struct mesh_rkey rkey;
    uint64_t address;
    enum mesh_rdma_access_path access_path;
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

/* Returns the worst access path over the link's rails. The region must be registered with them. */
enum mesh_rdma_access_path mesh_rdma_access_path_of(const struct mesh_rdma_link *link,
                                                    struct mesh_region *region);

/* If this end stages the region for a known reason, puts that in the link's note and returns it.
 * Otherwise it returns an empty string. */
const char *mesh_rdma_note_staging(struct mesh_rdma_link *link, struct mesh_region *region);
