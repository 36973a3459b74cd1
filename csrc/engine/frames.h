/* Handles the frames of a control socket that any thread may handle. That is the monitor thread, or
 * a waiting caller that has borrowed the socket. */
#pragma once

#include "link/link.h"

static inline bool mesh_frame_needs_monitor(const struct mesh_frame *frame)
{
    return frame->type == MESH_FRAME_HEARTBEAT || frame->type == MESH_FRAME_LEASE_QUESTION ||
           frame->type == MESH_FRAME_LOSS_REPORT;
}

/* Copies out the body of a frame whose size is fixed. Returns false if it has another size. */
bool mesh_frame_copy_body(const struct mesh_frame *frame, void *body, size_t size);
/* Fails the link, because the frame is invalid. */
void mesh_frame_refuse(struct mesh_link *link, const struct mesh_frame *frame);
/* Needs the control socket's `receive_lock`. */
void mesh_frame_handle(struct mesh_link *link, const struct mesh_frame *frame);

enum mesh_frames_outcome {
    MESH_FRAMES_NONE,
    MESH_FRAMES_HANDLED,
    MESH_FRAMES_LEFT, /* A frame or a failure needs the monitor thread. */
};

/* Reads once from a control socket that the caller has borrowed, and handles the frames. */
enum mesh_frames_outcome mesh_frames_poll(struct mesh_link *link);
