#include "engine/frames.h"

#include <errno.h>
#include <string.h>

#include "engine/am_arrival.h"
#include "link/context.h"
#include "link/lease_use.h"
#include "link/outbox.h"
#include "link/peer.h"
#include "link/remap_check.h"
#include "link/remotes.h"

enum { MAX_GOODBYE = 400, MAX_UNREAD_MESSAGES = 256 * MESH_MIB };

bool mesh_frame_copy_body(const struct mesh_frame *frame, void *body, size_t size)
{
    return frame->length == size && memcpy(body, frame->body, size);
}

void mesh_frame_refuse(struct mesh_link *link, const struct mesh_frame *frame)
{
    mesh_link_fail(link, "it sent a control frame that cannot be taken (type %u, %u bytes)",
                   frame->type, frame->length);
}

/* Returns false if the frame cannot be taken. */
static bool take(struct mesh_link *link, const struct mesh_frame *frame)
{
    struct mesh_events *events = &link->peer->context->events;
    uint32_t ack;
    uint64_t region;
    struct mesh_credit credit;
    struct mesh_lease_answer answer;
    struct mesh_remap_answer remap;
    switch (frame->type) {
    case MESH_FRAME_GOODBYE:
        atomic_store(&link->heard_goodbye, true);
        mesh_link_fail(link, "%.*s", (int)MESH_MIN(frame->length, MAX_GOODBYE), frame->body);
        return true;
    case MESH_FRAME_PYTHON:
        if (atomic_load(&events->payload_bytes) > MAX_UNREAD_MESSAGES)
            return false;
        mesh_events_post(events, MESH_EVENT_MESSAGE, link->id, 0, frame->body, frame->length);
        return true;
    case MESH_FRAME_AM:
        return mesh_am_deliver(link, frame->body, frame->length);
    case MESH_FRAME_ARRIVED:
        return mesh_frame_copy_body(frame, &ack, sizeof ack) && mesh_outbox_note_ack(link, ack);
    case MESH_FRAME_CREDIT:
        return mesh_frame_copy_body(frame, &credit, sizeof credit) &&
               mesh_outbox_add_credit(link, credit);
    case MESH_FRAME_LEASE_ANSWER:
        return mesh_frame_copy_body(frame, &answer, sizeof answer) &&
               mesh_lease_use_note_answer(link, answer);
    case MESH_FRAME_REMAP_QUESTION:
        return mesh_remap_check_answer(link, frame);
    case MESH_FRAME_REMAP_ANSWER:
        if (!mesh_frame_copy_body(frame, &remap, sizeof remap))
            return false;
        mesh_remap_check_note_answer(link, remap);
        return true;
    case MESH_FRAME_REVOKE:
    case MESH_FRAME_RELEASED:
        if (!mesh_frame_copy_body(frame, &region, sizeof region))
            return false;
        if (frame->type == MESH_FRAME_REVOKE)
            mesh_remote_revoke(link, region);
        else
            mesh_events_post(events, MESH_EVENT_RELEASED, link->id, region, NULL, 0);
        return true;
    }
    return false;
}

void mesh_frame_handle(struct mesh_link *link, const struct mesh_frame *frame)
{
    if (!take(link, frame))
        mesh_frame_refuse(link, frame);
}

/* Handles the frames that have been read. Returns EAGAIN unless the monitor thread is needed. */
static int handle_all(struct mesh_link *link)
{
    struct mesh_frame frame;
    int code = 0;
    while (!atomic_load(&link->failed) && !(code = mesh_control_peek(&link->control, &frame)) &&
           !mesh_frame_needs_monitor(&frame)) {
        mesh_control_consume(&link->control, &frame);
        mesh_frame_handle(link, &frame);
    }
    return code;
}

enum mesh_frames_outcome mesh_frames_poll(struct mesh_link *link)
{
    struct mesh_control *control = &link->control;
    if (pthread_mutex_trylock(&control->receive_lock))
        return MESH_FRAMES_NONE;
    int code = atomic_load(&link->failed) ? ECONNRESET : mesh_control_read(control);
    enum mesh_frames_outcome outcome = code == EAGAIN                        ? MESH_FRAMES_NONE
                                       : !code && handle_all(link) == EAGAIN ? MESH_FRAMES_HANDLED
                                                                             : MESH_FRAMES_LEFT;
    pthread_mutex_unlock(&control->receive_lock);
    return outcome;
}
