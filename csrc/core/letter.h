/* What one agent tells another in order: a notification, an immediate or a message.
 *
 * Letters travel on the control socket. The receiver acknowledges each as it arrives, and returns
 * credit as its program takes them, so a slow one holds at most a window of each kind. */
#pragma once

#include "base/list.h"
#include "base/system.h"

enum mr_letter_kind {
    MR_LETTER_NOTIFICATION,
    MR_LETTER_IMMEDIATE, /* `number` is its value */
    MR_LETTER_MESSAGE,   /* with a `number` it is a ticket: its bytes wait in that region */
    MR_LETTER_RECEIPT,   /* the ticket's bytes have been fetched, or the payload says why not */
    MR_LETTER_RECALL,    /* the ticket is void */
    MR_LETTER_KINDS,
};

enum {
    MR_MAX_PAYLOAD = 1 * MR_MIB,
    MR_LETTER_WINDOW = 4 * MR_MIB, /* for each kind, on each link */
    MR_LETTER_OVERHEAD = 256,
};

/* The body of a frame: this, then the payload. */
struct mr_envelope {
    uint64_t kind;
    int64_t number;
    uint64_t size;    /* of the payload, or of a ticket's bytes */
    uint64_t expires; /* by the receiver's clock; set as it leaves */
};

/* The body of the answer to a letter, as 32 bits. */
enum mr_verdict { MR_LETTER_ACCEPTED, MR_LETTER_EXPIRED, MR_LETTER_REFUSED };

struct mr_credit {
    uint32_t kind, bytes;
};

struct mr_letter {
    struct mr_list node;
    uint32_t length; /* of the payload */

    struct mr_transfer *transfer; /* outgoing: it ends with the answer; null if it has timed out */
    enum { MR_LETTER_HELD, MR_LETTER_READY, MR_LETTER_SENT, MR_LETTER_ARRIVED } stage;

    struct mr_peer *sender; /* incoming; a reference */
    uint64_t link_id;       /* incoming: where credit is due, or 0 */
    uint64_t serial;        /* incoming: in the order of arrival */
    bool is_recalled;       /* incoming: a ticket that became void while a receiver had it */
    char *fetched;          /* incoming, owned: a ticket's bytes, if a receiver gave them back */

    struct mr_envelope envelope;
    char payload[];
};

/* Null if memory is out. The payload is copied. */
struct mr_letter *mr_letter_new(struct mr_envelope envelope, const void *payload, uint32_t length);
void mr_letter_free(struct mr_letter *letter);

static inline uint32_t mr_letter_cost(const struct mr_letter *letter)
{
    return MR_LETTER_OVERHEAD + letter->length;
}
