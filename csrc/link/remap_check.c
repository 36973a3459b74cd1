#include "link/remap_check.h"

#include <stdlib.h>
#include <string.h>

#include "link/context.h"
#include "link/peer.h"
#include "plan/footprint.h"

static void ask(struct mesh_transfer *transfer, const struct mesh_footprint *footprint)
{
    struct mesh_peer *peer = transfer->peer;
    size_t length =
        sizeof(struct mesh_remap_question) + footprint->count * sizeof(struct mesh_remap_range);
    struct mesh_remap_question *question = mesh_alloc_zeroed(length);
    transfer->remap_check = question->serial = ++peer->last_question;
    for (size_t i = 0; i < footprint->count; i++) {
        const struct mesh_extent *extent = &footprint->extents[i];
        question->ranges[i] =
            (struct mesh_remap_range){extent->pair->remote->id, extent->offset, extent->length};
    }
    mesh_map_add(&peer->remap_checks, question->serial, transfer);
    mesh_list_append(&peer->answer_waiting, &transfer->node);
    mesh_control_send(&peer->link->control, MESH_FRAME_REMAP_QUESTION, question, length);
    free(question);
}

static bool needs_check(const struct mesh_plan *plan)
{
    for (size_t i = 0; i < plan->pair_count; i++)
        if (plan->pairs[i].remote->needs_remap_check)
            return true;
    return false;
}

void mesh_remap_check_ask(struct mesh_transfer *transfer)
{
    struct mesh_peer *peer = transfer->peer;
    const struct mesh_plan *plan = &transfer->plan;
    const struct mesh_region *own = plan->gpus ? mesh_footprint_find_remapped(plan) : NULL;
    if (own) {
        transfer->error = mesh_alloc_zeroed(sizeof *transfer->error);
        mesh_fail(transfer->error, MESH_STALE_REGION,
                  "local region '%s' was remapped during the transfer, so do not use the bytes "
                  "that were moved; register it again",
                  own->name);
    }
    if (own || !needs_check(plan))
        return;
    if (!peer->link) {
        transfer->error = mesh_alloc_zeroed(sizeof *transfer->error);
        mesh_fail(transfer->error, MESH_PEER_UNAVAILABLE,
                  "the link to peer '%s' failed before it could confirm the transfer", peer->alias);
        return;
    }
    struct mesh_footprint footprint = {.side = MESH_REMOTE};
    for (size_t i = 0; i < plan->piece_count; i++)
        if (plan->pieces[i].pair->remote->needs_remap_check)
            mesh_footprint_add(&footprint, &plan->pieces[i]);
    ask(transfer, &footprint);
    mesh_footprint_free(&footprint);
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
    struct mesh_remap_range range;
    size_t head = sizeof(struct mesh_remap_question);
    if (question->length < head || (question->length - head) % sizeof range)
        return false;
    memcpy(&answer.serial, question->body, sizeof answer.serial);
    for (size_t at = head; answer.is_intact && at < question->length; at += sizeof range) {
        memcpy(&range, question->body + at, sizeof range);
        struct mesh_region *region =
            mesh_regions_acquire(&link->peer->context->regions, range.region);
        answer.is_intact = region && mesh_range_fits(range.offset, range.length, region->length) &&
                           !mesh_region_is_remapped_at(region, range.offset, range.length);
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
