#include "transports/rdma/failure.h"

#include <stdio.h>

/* How long a flushed queue pair waits for the event that gives the cause. */
#define FAULT_EVENT_TIME (100 * MESH_MILLISECOND)

void mesh_rdma_fail_rail(struct mesh_link *link, unsigned rail, const char *what, const char *why)
{
    mesh_link_fail(link, "%s on the rail from %s: %s", what,
                   ((struct mesh_rdma_link *)link)->rails[rail].label, why);
}

/* Sends and receives complete in no common order, so a flush may come before its cause. */
void mesh_rdma_failure_note(struct mesh_rdma_failure *failure, const struct ibv_wc *completion)
{
    if (!failure->at ||
        (failure->status == IBV_WC_WR_FLUSH_ERR && completion->status != IBV_WC_WR_FLUSH_ERR))
        *failure =
            (struct mesh_rdma_failure){mesh_now(), completion->status, completion->vendor_err};
}

/* A request is flushed because its queue pair had failed already. If no completion gave the cause,
 * then an asynchronous event does, which the event loop may not have read yet. */
static bool report_flush(const struct mesh_rdma_failure *failure, struct mesh_link *link,
                         unsigned rail, const struct mesh_rdma_queue_pair *pair)
{
    const char *fault = atomic_load(&pair->fault);
    if (!fault && mesh_now() - failure->at < FAULT_EVENT_TIME)
        return false;
    mesh_rdma_fail_rail(link, rail, "a transfer was flushed after its queue pair failed",
                        fault ? fault
                              : "the NIC gave no cause, so look in the kernel's log (dmesg)");
    return true;
}

bool mesh_rdma_failure_report(const struct mesh_rdma_failure *failure, struct mesh_link *link,
                              unsigned rail, const struct mesh_rdma_queue_pair *pair)
{
    if (failure->status == IBV_WC_WR_FLUSH_ERR)
        return report_flush(failure, link, rail, pair);
    char why[300];
    if (failure->status == IBV_WC_RETRY_EXC_ERR)
        snprintf(why, sizeof why,
                 "transport retry counter exceeded; if the peer still runs, the path is down, is "
                 "congested or drops large frames, so check its cables and its MTU, or raise "
                 "MESHRDMA_ACK_TIMEOUT from %u, which allows %.2g s",
                 pair->path.ack_timeout, mesh_rdma_queue_pair_retry_seconds(pair));
    else
        snprintf(why, sizeof why, "%s, with the vendor's code %#x",
                 ibv_wc_status_str(failure->status), failure->vendor_code);
    mesh_rdma_fail_rail(link, rail, "a transfer failed", why);
    return true;
}
