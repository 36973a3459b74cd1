#include "link/lease_use.h"

#include "link/link.h"
#include "link/peer.h"

struct mesh_lease_use *mesh_lease_use_new(struct mesh_lease_id id)
{
    struct mesh_lease_use *use = mesh_alloc_zeroed(sizeof *use);
    use->id = id;
    return use;
}

static void send_question(struct mesh_link *link, const struct mesh_lease_use *use,
                          enum mesh_lease_step step)
{
    struct mesh_lease_question question = {use->serial, step, use->id};
    mesh_control_send(&link->control, MESH_FRAME_LEASE_QUESTION, &question, sizeof question);
}

static void ask(struct mesh_transfer *transfer, enum mesh_lease_step step)
{
    struct mesh_peer *peer = transfer->peer;
    struct mesh_lease_use *use = transfer->lease;
    if (!use->serial) {
        use->serial = ++peer->last_question;
        mesh_map_add(&peer->leased, use->serial, transfer);
    }
    use->link_id = peer->link->id;
    use->stage = step == MESH_LEASE_BEGIN_WRITE ? MESH_LEASE_ANNOUNCED : MESH_LEASE_CONFIRMING;
    mesh_list_append(&peer->answer_waiting, &transfer->node);
    send_question(peer->link, use, step);
}

void mesh_lease_use_announce(struct mesh_transfer *transfer)
{
    ask(transfer, MESH_LEASE_BEGIN_WRITE);
}

static struct mesh_lease_use *take_use(struct mesh_transfer *transfer)
{
    struct mesh_lease_use *use = transfer->lease;
    transfer->lease = NULL;
    mesh_map_remove(&transfer->peer->leased, use->serial);
    return use;
}

bool mesh_lease_use_must_wait(struct mesh_transfer *transfer)
{
    struct mesh_peer *peer = transfer->peer;
    struct mesh_link *link = peer->link;
    struct mesh_lease_use *use = transfer->lease;
    /* END_WRITE promises that no more bytes can land, which a link that has failed cannot know. The
     * owner ends such a write itself, once its end of the link is quiesced. */
    bool owes_end = (use->stage == MESH_LEASE_ANNOUNCED || use->stage == MESH_LEASE_WRITING) &&
                    link && link->id == use->link_id;
    if (!transfer->error) {
        if (link)
            ask(transfer, owes_end ? MESH_LEASE_END_WRITE : MESH_LEASE_CHECK);
        else
            mesh_peer_park(peer, transfer);
        return true;
    }
    take_use(transfer);
    /* The bytes of an abandoned slice can land until the target has answered it. */
    if (owes_end && use->stage == MESH_LEASE_WRITING && link->abandoned_writes) {
        mesh_list_append(&link->unended_writes, &use->node);
        return false;
    }
    if (owes_end)
        send_question(link, use, MESH_LEASE_END_WRITE);
    free(use);
    return false;
}

void mesh_lease_use_end_abandoned(struct mesh_link *link)
{
    MESH_LIST_EACH(struct mesh_lease_use, use, &link->unended_writes, node)
    if (!atomic_load(&link->failed))
        send_question(link, use, MESH_LEASE_END_WRITE);
    mesh_list_free_all(&link->unended_writes);
}

static void fail_expired(struct mesh_transfer *transfer)
{
    const char *outcome = transfer->lease->stage == MESH_LEASE_ANNOUNCED ? "nothing was written"
                          : transfer->plan.op == MESH_WRITE
                              ? "some or all of the bytes may have been written"
                              : "do not use the bytes that were read";
    struct mesh_error error;
    mesh_fail(&error, MESH_LEASE_EXPIRED,
              "the lease has run out or been revoked, or peer '%s' never gave it; %s",
              transfer->peer->alias, outcome);
    mesh_transfer_abort(transfer, &error);
}

/* Returns the queue that the transfer has entered, if any. */
static int proceed(struct mesh_transfer *transfer)
{
    mesh_list_remove(&transfer->node);
    if (transfer->lease->stage == MESH_LEASE_CONFIRMING) {
        free(take_use(transfer));
        mesh_transfer_try_finish(transfer);
        return MESH_NO_QUEUE;
    }
    /* A draining link takes it too, since the drain has been waiting for it. */
    transfer->lease->stage = MESH_LEASE_WRITING;
    mesh_peer_enqueue(transfer->peer, transfer);
    return transfer->queue;
}

bool mesh_lease_use_note_answer(struct mesh_link *link, struct mesh_lease_answer answer)
{
    struct mesh_peer *peer = link->peer;
    int queue = MESH_NO_QUEUE;
    bool is_valid = true;
    pthread_mutex_lock(&peer->lock);
    /* The transfer may have ended since it asked. */
    struct mesh_transfer *transfer = mesh_map_get(&peer->leased, answer.serial);
    if (transfer && peer->link == link && transfer->lease->link_id == link->id) {
        if (!answer.is_live)
            fail_expired(transfer);
        else if ((is_valid = transfer->lease->stage != MESH_LEASE_WRITING))
            queue = proceed(transfer);
    }
    pthread_mutex_unlock(&peer->lock);
    /* A thread that waits for the write has left its lanes, so the progress threads must drive it.
     */
    for (unsigned i = 0; queue != MESH_NO_QUEUE && i < link->lane_count; i++)
        if (mesh_lane_serves(link->lanes[i], queue))
            mesh_lane_wake(link->lanes[i]);
    return is_valid;
}
