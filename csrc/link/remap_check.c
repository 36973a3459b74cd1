#include "link/remap_check.h"

#include <stdlib.h>
#include <string.h>

#include "link/context.h"
#include "link/peer.h"

void mesh_remap_check_ask(struct mesh_transfer *transfer)
{
    struct mesh_peer *peer = transfer->peer;
    const struct mesh_plan *plan = &transfer->plan;
    uint64_t serial = ++peer->last_lease_serial, *question = NULL;
    size_t words = 1;
    for (size_t i = 0; i < plan->pair_count; i++) {
        struct mesh_remote *remote = plan->pairs[i].remote;
        if (!remote->needs_remap_check || remote->last_remap_check == serial)
            continue;
        if (!question)
            question = mesh_alloc_zeroed((1 + plan->pair_count) * sizeof *question);
        remote->last_remap_check = serial;
        question[words++] = remote->id;
    }
    if (!question)
        return;
    if (peer->link) {
        transfer->remap_check = question[0] = serial;
        mesh_map_add(&peer->remap_checks, serial, transfer);
        mesh_list_append(&peer->lease_waiting, &transfer->node);
        mesh_control_send(&peer->link->control, MESH_FRAME_REMAP_QUESTION, question,
                          words * sizeof *question);
    } else {
        transfer->error = mesh_alloc_zeroed(sizeof *transfer->error);
        mesh_fail(transfer->error, MESH_PEER_UNAVAILABLE,
                  "the link to peer '%s' failed before it could confirm the transfer", peer->alias);
    }
    free(question);
}

static void forget(struct mesh_transfer *transfer)
{
    mesh_map_remove(&transfer->peer->remap_checks, transfer->remap_check);
    transfer->remap_check = 0;
}

bool mesh_remap_check_must_wait(struct mesh_transfer *transfer)
{
    if (transfer->error)
        forget(transfer);
    return !transfer->error;
}

bool mesh_remap_check_answer(struct mesh_link *link, const struct mesh_frame *question)
{
    struct mesh_remap_answer answer = {.is_intact = true};
    uint64_t id;
    if (!question->length || question->length % sizeof id)
        return false;
    memcpy(&answer.serial, question->body, sizeof answer.serial);
    for (size_t at = sizeof id; answer.is_intact && at < question->length; at += sizeof id) {
        memcpy(&id, question->body + at, sizeof id);
        struct mesh_region *region = mesh_regions_acquire(&link->peer->context->regions, id);
        answer.is_intact = region && !mesh_region_is_remapped(region);
        if (region)
            mesh_region_release(region);
    }
    mesh_control_send(&link->control, MESH_FRAME_REMAP_ANSWER, &answer, sizeof answer);
    return true;
}

void mesh_remap_check_note_answer(struct mesh_link *link, struct mesh_remap_answer answer)
{
    struct mesh_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    /* The transfer may have ended since it asked. */
    struct mesh_transfer *transfer = mesh_map_get(&peer->remap_checks, answer.serial);
    if (transfer && answer.is_intact) {
        forget(transfer);
        mesh_list_remove(&transfer->node);
        mesh_transfer_try_finish(transfer);
    } else if (transfer) {
        struct mesh_error error;
        mesh_fail(&error, MESH_STALE_REGION,
                  "peer '%s' has remapped GPU memory under its registration, and must register it "
                  "again; %s",
                  peer->alias,
                  transfer->plan.op == MESH_READ ? "do not use the bytes that were read"
                                                 : "the bytes that were written are lost");
        mesh_transfer_abort(transfer, &error);
    }
    pthread_mutex_unlock(&peer->lock);
}
