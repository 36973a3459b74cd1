/* What one agent tells another in order: a notification, an immediate or a message.
 *
 * Letters travel on the control socket. The receiver acknowledges each as it arrives, and returns
 * credit as its program takes them, so a slow one holds at most a window of each kind. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_link;

enum mesh_am_kind {
    MESH_AM_NOTIFICATION,
    MESH_AM_IMMEDIATE,   /* `number` is its value */
    MESH_AM_MESSAGE,     /* with a `number` it is a ticket: its bytes wait in that region */
    MESH_AM_RNDV_FIN,    /* the ticket's bytes have been fetched, or the payload says why not */
    MESH_AM_RNDV_CANCEL, /* the ticket is void */
    MESH_AM_KINDS,
};

enum {
    MESH_MAX_PAYLOAD = 1 * MESH_MIB,
    MESH_AM_WINDOW = 4 * MESH_MIB, /* for each kind, on each link */
    MESH_AM_OVERHEAD = 256,
};

/* The body of a frame: this, then the payload. */
struct mesh_am_header {
    uint64_t kind;
    int64_t number;
    uint64_t size;    /* of the payload, or of a ticket's bytes */
    uint64_t expires; /* by the receiver's clock; set as it leaves */
};

/* The body of the answer to a letter, as 32 bits. */
enum mesh_am_ack { MESH_AM_ACCEPTED, MESH_AM_EXPIRED, MESH_AM_REFUSED };

struct mesh_credit {
    uint32_t kind, bytes;
};

struct mesh_am {
    struct mesh_list node;
    uint32_t length; /* of the payload */

    struct mesh_transfer
        *transfer; /* outgoing: it ends with the answer; null if it has timed out */
    enum { MESH_AM_HELD, MESH_AM_READY, MESH_AM_SENT, MESH_AM_ARRIVED } state;

    struct mesh_peer *sender; /* incoming; a reference */
    uint64_t link_id;         /* incoming: where credit is due, or 0 */
    uint64_t serial;          /* incoming: in the order of arrival */
    bool is_cancelled;        /* incoming: a ticket that became void while a receiver had it */
    char *fetched;            /* incoming, owned: a ticket's bytes, if a receiver gave them back */

    struct mesh_am_header header;
    char payload[];
};

/* Null if memory is out. The payload is copied. */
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
