/* The framing of a link's control socket: an 8-byte little-endian header (type, length), then a
 * body. No bulk data passes here, so a heartbeat never waits behind a transfer. The bytes go
 * through tls/session.h.
 *
 * Between two processes on one host the frames pass through a pair of rings instead. The socket
 * then only wakes the other end's monitor thread, and tells when that end has gone. */
#pragma once

#include "link/control_ring.h"

struct mesh_tls;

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
    MESH_FRAME_LOSS_REPORT,    /* struct mesh_loss_report */
    MESH_FRAME_REMAP_QUESTION, /* See remap_check.h. */
    MESH_FRAME_REMAP_ANSWER,   /* struct mesh_remap_answer */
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
    /* This guards everything up to `receive_lock`, and closing `fd`. Only `tls` locks under it. */
    pthread_mutex_t lock;
    int fd;
    struct mesh_tls *tls; /* null unless the socket is encrypted; it lives as long as `fd` */
    int poller;           /* the monitor thread's, or -1 */
    void *tag;
    bool awaits_room; /* The poller also reports that the socket has become writable. */
    struct mesh_backlog outgoing;
    struct mesh_control_ring_end out_ring; /* Its ring is null unless the transport has rings. */
    int send_error;
    bool is_borrowed; /* A waiting caller is polling for frames. */
    bool is_disarmed; /* Arriving frames do not wake the monitor thread. */
    bool is_corked;   /* The kernel holds back an ack, to send it with the next frame. */
    /* How many active messages in a row this end has answered promptly; see dialogue.h. */
    atomic_uint answers;

    pthread_mutex_t receive_lock; /* guards what follows, and is held while frames are handled */
    struct mesh_backlog incoming;
    struct mesh_control_ring_end in_ring;
    bool may_have_unread; /* The last read filled the buffer. Acks are sent under this lock too. */
};

/* From this many prompt answers on, the control socket is in a dialogue. */
enum { MESH_DIALOGUE_ANSWERS = 32 };

void mesh_control_init(struct mesh_control *control, int fd);
/* Makes the frames pass through shared memory, which must stay mapped until the link is freed. */
void mesh_control_use_rings(struct mesh_control *control, struct mesh_control_ring *in,
                            struct mesh_control_ring *out);
/* Makes `poller` report `tag` whenever there is something to receive or to flush. */
bool mesh_control_watch(struct mesh_control *control, int poller, void *tag,
                        struct mesh_error *error);
/* The caller must not hold `receive_lock`. */
void mesh_control_close(struct mesh_control *control);

/* Any thread may call these three, and they never block. A failure breaks the socket, which the
 * monitor thread then reports. */
void mesh_control_send(struct mesh_control *control, enum mesh_frame_type type, const void *body,
                       size_t length);
/* Makes the poller report the socket again, for frames that the caller has left unhandled. */
void mesh_control_report_again(struct mesh_control *control);
/* Sends an ack that was held back, and lets frames wake the monitor thread again. */
void mesh_control_end_dialogue(struct mesh_control *control);

/* Between these two calls, the calling thread must poll for frames. The first returns false, and
 * needs no second, if another caller is doing so. */
bool mesh_control_borrow(struct mesh_control *control);
void mesh_control_hand_back(struct mesh_control *control);

/* The rest need `receive_lock`. Those that return an int return 0 or an errno value, and EAGAIN
 * means that no whole frame has arrived. */

/* Only the monitor thread may call these two. After EAGAIN, the poller reports the next frame. */
int mesh_control_receive(struct mesh_control *control, struct mesh_frame *frame);
int mesh_control_flush(struct mesh_control *control);

/* These three are for a caller that has borrowed the socket. The first reads once, and the second
 * looks only at what has been read. */
int mesh_control_read(struct mesh_control *control);
int mesh_control_peek(struct mesh_control *control, struct mesh_frame *frame);
void mesh_control_consume(struct mesh_control *control, const struct mesh_frame *frame);
