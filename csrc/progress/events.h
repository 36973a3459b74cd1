/* The queue of events from the data plane to the agent's Python code. Any thread may post, and one
 * thread takes them in order. An event's `subject` is the id of the link or peer that it
 * concerns. */
#pragma once

#include "base/list.h"
#include "base/system.h"

enum mesh_event_kind {
    MESH_EVENT_MESSAGE, /* The agent at the other end of a link sent the payload. */
    /* A link's lanes are closed. The payload says why. `detail` is 1 if the peer had started its
     * end, and has said no goodbye. */
    MESH_EVENT_LINK_DOWN,
    MESH_EVENT_RELEASED,      /* The other end of a link has stopped using our region `detail`. */
    MESH_EVENT_REVOKED,       /* A peer's region `detail` is gone. */
    MESH_EVENT_PARKED,        /* Transfers with a peer are waiting for a link. */
    MESH_EVENT_NEEDS_STAGING, /* A link is draining, to be replaced by one that can stage. */
    /* Active messages of kind `detail` are being refused. The payload is the alias of one
     * sender. */
    MESH_EVENT_INBOX_FULL,
    MESH_EVENT_DONE,     /* A watched transfer is done. The subject is its address. */
    MESH_EVENT_UNWANTED, /* A join wants a future cancelled. The subject is the future's address. */
};

struct mesh_event {
    struct mesh_list node;
    enum mesh_event_kind kind;
    uint64_t subject, detail;
    size_t length;
    char payload[];
};

struct mesh_events {
    pthread_mutex_t lock;
    struct mesh_list pending;
    _Atomic size_t payload_bytes; /* posted and not yet taken */
    int doorbell;                 /* readable while events are pending */
};

bool mesh_events_init(struct mesh_events *events, struct mesh_error *error);
/* Events that are posted after this are dropped. */
void mesh_events_close(struct mesh_events *events);
void mesh_events_post(struct mesh_events *events, enum mesh_event_kind kind, uint64_t subject,
                      uint64_t detail, const void *payload, size_t length);
/* Returns the oldest event, which the caller frees, or null. */
struct mesh_event *mesh_events_take(struct mesh_events *events);
