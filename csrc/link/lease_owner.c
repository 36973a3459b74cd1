#include "link/lease_owner.h"

#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

#define MOST_RECALL_TIME (5 * MESH_SECOND)
/* Nothing signals that a closed link has become quiesced, so it is polled. */
#define QUIESCE_POLL (10 * MESH_MILLISECOND)

struct admitted_write {
    struct mesh_list node;
    struct mesh_link *link;   /* a reference */
    struct mesh_lease *lease; /* a reference */
    uint64_t serial;
    uint64_t must_stop_by; /* 0 until it is recalled */
};

void mesh_lease_owner_init(struct mesh_lease_owner *owner, uint64_t timeout)
{
    mesh_list_init(&owner->writes);
    owner->recall_time = MESH_MIN(timeout, MOST_RECALL_TIME);
    owner->reviews_at = MESH_NEVER;
}

static void send_answer(struct mesh_link *link, uint64_t serial, bool is_live)
{
    struct mesh_lease_answer answer = {serial, is_live};
    mesh_control_send(&link->control, MESH_FRAME_LEASE_ANSWER, &answer, sizeof answer);
}

static void forget(struct admitted_write *write, bool can_land)
{
    if (!can_land)
        mesh_lease_remove_writer(write->lease);
    mesh_lease_unref(write->lease);
    mesh_map_remove(&write->link->admitted_writes, write->serial);
    mesh_link_unref(write->link);
    mesh_list_remove(&write->node);
    free(write);
}

static bool admit(struct mesh_lease_owner *owner, struct mesh_link *link,
                  struct mesh_lease_question question)
{
    struct mesh_leases *leases = &link->peer->context->leases;
    struct mesh_lease *lease = mesh_leases_add_writer(leases, question.id);
    if (!lease)
        return false;
    struct admitted_write *write = mesh_alloc_zeroed(sizeof *write);
    *write = (struct admitted_write){
        .link = mesh_link_ref(link), .lease = lease, .serial = question.serial};
    mesh_list_append(&owner->writes, &write->node);
    mesh_map_add(&link->admitted_writes, write->serial, write);
    uint64_t ends_at = mesh_lease_end_time(leases, lease);
    owner->reviews_at = MESH_MIN(owner->reviews_at, ends_at);
    return true;
}

bool mesh_lease_owner_answer(struct mesh_lease_owner *owner, struct mesh_link *link,
                             struct mesh_lease_question question)
{
    struct admitted_write *write = mesh_map_get(&link->admitted_writes, question.serial);
    if (question.step > MESH_LEASE_END_WRITE || (write && question.step != MESH_LEASE_END_WRITE))
        return false;
    if (question.step == MESH_LEASE_BEGIN_WRITE) {
        if (link->admitted_writes.count == MESH_MAX_ADMITTED_WRITES)
            return false;
        send_answer(link, question.serial, admit(owner, link, question));
        return true;
    }
    /* A write that was cancelled before its refusal arrived ends without having been admitted. */
    if (write)
        forget(write, false);
    send_answer(link, question.serial,
                mesh_leases_is_live(&link->peer->context->leases, question.id));
    return true;
}

/* Returns when to look at the write again. */
static uint64_t review(struct mesh_lease_owner *owner, struct admitted_write *write, uint64_t now)
{
    struct mesh_link *link = write->link;
    if (atomic_load(&link->failed)) {
        if (!mesh_link_is_quiesced(link))
            return now + QUIESCE_POLL;
        forget(write, false);
        return MESH_NEVER;
    }
    if (!write->must_stop_by) {
        uint64_t ends_at = mesh_lease_end_time(&link->peer->context->leases, write->lease);
        if (ends_at)
            return ends_at;
        send_answer(link, write->serial, false);
        write->must_stop_by = now + owner->recall_time;
    }
    if (now >= write->must_stop_by)
        mesh_link_fail_with_goodbye(link, "it did not stop writing in time when a lease ended",
                                    "a lease of its ended, and a write did not stop in time");
    return write->must_stop_by;
}

void mesh_lease_owner_review(struct mesh_lease_owner *owner, uint64_t now)
{
    owner->reviews_at = MESH_NEVER;
    MESH_LIST_EACH(struct admitted_write, write, &owner->writes, node)
    {
        uint64_t next = review(owner, write, now);
        owner->reviews_at = MESH_MIN(owner->reviews_at, next);
    }
}

void mesh_lease_owner_stop(struct mesh_lease_owner *owner)
{
    MESH_LIST_EACH(struct admitted_write, write, &owner->writes, node)
    forget(write, !mesh_link_is_quiesced(write->link));
}
