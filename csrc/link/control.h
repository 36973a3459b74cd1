/* The framing of a link's control socket: an 8-byte little-endian header (type, length), then a
 * body. No bulk data passes here, so a heartbeat never waits behind a transfer. The bytes go
 * through base/socket.h. */
#pragma once

#include "base/system.h"

#define MESH_MAX_FRAME_BODY (16 * MESH_MIB)

enum mesh_frame_type {
    MESH_FRAME_HEARTBEAT = 1,  /* struct mesh_heartbeat */
    MESH_FRAME_GOODBYE,        /* text: why the sender is closing the link */
    MESH_FRAME_REVOKE,         /* a region id; the receiver stops using it, then answers RELEASED */
    MESH_FRAME_RELEASED,       /* a region id */
    MESH_FRAME_PYTHON,         /* a message between the two agents' Python code, opaque here */
    MESH_FRAME_AM,             /* an active message; see am.h */
    MESH_FRAME_ARRIVED,        /* enum mesh_am_ack, for the oldest unacknowledged active message */
    MESH_FRAME_CREDIT,         /* struct mesh_credit */
    MESH_FRAME_LEASE_QUESTION, /* struct mesh_lease_question */
    MESH_FRAME_LEASE_ANSWER,   /* struct mesh_lease_answer */
};

struct mesh_frame {
    uint32_t type, length;
    const char *body; /* valid until the next receive */
};

/* A growing buffer of the bytes that are not yet sent, or not yet parsed. */
struct mesh_backlog {
    char *bytes;
    size_t start, end, capacity;
};

struct mesh_control {
    pthread_mutex_t lock; /* guards `outgoing`, `send_error`, and closing `fd` */
    int fd;
    struct mesh_backlog outgoing;
    int send_error;
    struct mesh_backlog incoming; /* Only the monitor thread may use this. */
};

void mesh_control_init(struct mesh_control *control, int fd);
void mesh_control_close(struct mesh_control *control);

/* Any thread may call this, and it never blocks. A failure breaks the socket, which the monitor
 * thread then reports. */
void mesh_control_send(struct mesh_control *control, enum mesh_frame_type type, const void *body,
                       size_t length);

/* Only the monitor thread may call these two. They return 0 or an errno value. EAGAIN means that no
 * whole frame has arrived. */
int mesh_control_flush(struct mesh_control *control);
int mesh_control_receive(struct mesh_control *control, struct mesh_frame *frame);
