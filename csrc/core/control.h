/* Frames on a link's control socket: an 8-byte little-endian header (type, length), then a body.
 * No bulk data passes here, so a heartbeat never waits behind a transfer. */
#pragma once

#include "base/system.h"

#define MR_MAX_FRAME_BODY (16 * MR_MIB)

enum mr_frame_type {
    MR_FRAME_HEARTBEAT = 1, /* struct mr_heartbeat */
    MR_FRAME_GOODBYE,       /* text: why the sender is closing the link */
    MR_FRAME_REVOKE,        /* a region id: stop using it, then answer with RELEASED */
    MR_FRAME_RELEASED,      /* a region id */
    MR_FRAME_MESSAGE,       /* from agent to agent; opaque here */
    MR_FRAME_LETTER,        /* an envelope and its payload; see letter.h */
    MR_FRAME_ARRIVED,       /* the verdict on the oldest letter that was not yet answered */
    MR_FRAME_CREDIT,        /* struct mr_credit */
};

struct mr_frame {
    uint32_t type, length;
    const char *body; /* valid until the next receive */
};

struct mr_backlog {
    char *bytes;
    size_t start, end, capacity;
};

struct mr_control {
    pthread_mutex_t lock; /* guards `outgoing`, `send_error`, and closing `fd` */
    int fd;
    struct mr_backlog outgoing;
    int send_error;
    struct mr_backlog incoming; /* the monitor's */
};

void mr_control_init(struct mr_control *control, int fd);
void mr_control_close(struct mr_control *control);

/* Any thread; never blocks. A failure breaks the socket, which the monitor then reports. */
void mr_control_send(struct mr_control *control, enum mr_frame_type type, const void *body,
                     size_t length);

/* The monitor's. These return 0 or an errno value; EAGAIN means that no whole frame has come. */
int mr_control_flush(struct mr_control *control);
int mr_control_receive(struct mr_control *control, struct mr_frame *frame);
