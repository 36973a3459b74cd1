/* Fails a link for what went wrong on one of its queue pairs, with the cause and the remedy. */
#pragma once

#include "transports/rdma/link.h"
#include "transports/rdma/queue_pair.h"

/* What a queue pair's failed completions have said. It belongs to the thread that has the lane. */
struct mesh_rdma_failure {
    uint64_t at; /* when the first was seen, or 0 */
    enum ibv_wc_status status;
    uint32_t vendor_code;
};

void mesh_rdma_failure_note(struct mesh_rdma_failure *failure, const struct ibv_wc *completion);

/* Fails the link and returns true, unless the cause may yet become known. The lane must then get
 * another turn, and call this again. */
bool mesh_rdma_failure_report(const struct mesh_rdma_failure *failure, struct mesh_link *link,
                              unsigned rail, const struct mesh_rdma_queue_pair *pair);

void mesh_rdma_fail_rail(struct mesh_link *link, unsigned rail, const char *what, const char *why);
