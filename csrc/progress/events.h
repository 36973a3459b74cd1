/* What the data plane tells the agent. Any thread posts; one thread takes, in order. */
#pragma once

#include "base/list.h"
#include "base/system.h"

enum mesh_event_kind {
    MESH_EVENT_MESSAGE,    /* link: the payload came from the agent at the other end */
    MESH_EVENT_LINK_DOWN,  /* link: its lanes are closed; the payload says why */
    MESH_EVENT_RELEASED,   /* link: the other end has let go of our region `detail` */
    MESH_EVENT_REVOKED,    /* peer: its region `detail` is gone */
    MESH_EVENT_PARKED,     /* peer: transfers are waiting for a link */
    MESH_EVENT_INBOX_FULL, /* letters of kind `detail` are being refused; the payload is a sender */
    MESH_EVENT_DONE,       /* the cookie of a watched transfer */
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
void mesh_events_close(struct mesh_events *events); /* later events are dropped */
void mesh_events_post(struct mesh_events *events, enum mesh_event_kind kind, uint64_t subject,
                      uint64_t detail, const void *payload, size_t length);
struct mesh_event *mesh_events_take(struct mesh_events *events); /* the caller frees it */
