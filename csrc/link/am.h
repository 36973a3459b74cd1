/* An active message (AM) is a small, ordered payload that one agent sends another on the control
 * socket: a notification, an immediate, a message of `send`, or a step of a rendezvous.
 *
 * The receiver acknowledges each as it arrives, and returns credit as its program takes them. So a
 * slow receiver holds at most one window of each kind.
 *
 * A message above MESH_MAX_PAYLOAD uses the rendezvous protocol. The sender registers the bytes as
 * a region, and sends its id in an RTS (ready to send). The receiver fetches the bytes with an
 * ordinary read, and answers with a FIN. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_link;

enum mesh_am_kind {
    MESH_AM_NOTIFICATION,
    MESH_AM_IMMEDIATE,   /* `number` is its value. */
    MESH_AM_MESSAGE,     /* If `number` is not 0, this is an RTS and `number` is the region's id. */
    MESH_AM_RNDV_FIN,    /* The bytes of RTS `number` were fetched, or the payload says why not. */
    MESH_AM_RNDV_CANCEL, /* The sender has withdrawn RTS `number`. */
    MESH_AM_KINDS,
};

enum {
    MESH_MAX_PAYLOAD = 1 * MESH_MIB,
    MESH_AM_WINDOW = 4 * MESH_MIB, /* the credit for each kind, on each link */
    MESH_AM_OVERHEAD = 256,
};

/* The body of an AM frame is this header, followed by the payload. */
struct mesh_am_header {
    uint64_t kind;
    int64_t number;
    uint64_t size;    /* the size of the payload, or of the region that an RTS names */
    uint64_t expires; /* a time on the receiver's clock, set when the message is sent */
};

/* The acknowledgement of an active message. It is the 32-bit body of an ARRIVED frame. */
enum mesh_am_ack { MESH_AM_ACCEPTED, MESH_AM_EXPIRED, MESH_AM_REFUSED };

struct mesh_credit {
    uint32_t kind, bytes;
};

struct mesh_am {
    struct mesh_list node;
    uint32_t length; /* the length of the payload */

    /* These two are for an outgoing message. Its transfer ends with the ack, and is null if it has
     * timed out before that. A message is HELD until its transfer's bytes have landed. */
    struct mesh_transfer *transfer;
    enum { MESH_AM_HELD, MESH_AM_READY, MESH_AM_SENT, MESH_AM_ARRIVED } state;

    /* The next five are for an incoming message. `sender` is a reference. */
    struct mesh_peer *sender;
    uint64_t link_id;  /* the link that is owed credit for it, or 0 */
    uint64_t serial;   /* its position in the order of arrival */
    bool is_cancelled; /* It is an RTS that was cancelled while a receive had it. */
    char *fetched;     /* owned; the bytes of an RTS that a receive fetched and gave back */

    struct mesh_am_header header;
    char payload[];
};

/* Copies the payload. Returns null if memory is out. */
struct mesh_am *mesh_am_new(struct mesh_am_header header, const void *payload, uint32_t length);
void mesh_am_free(struct mesh_am *am);

/* These two are for incoming messages, and take the peer's lock. The first counts a message against
 * its sender's window, and returns false if it exceeds that. The second returns `am`. */
bool mesh_am_take_credit(struct mesh_link *link, const struct mesh_am *am);
struct mesh_am *mesh_am_return_credit(struct mesh_am *am);

static inline uint32_t mesh_am_cost(const struct mesh_am *am)
{
    return MESH_AM_OVERHEAD + am->length;
}
