/* What the data plane tells the agent. Any thread posts; one thread takes, in order. */
#pragma once

#include "base/list.h"
#include "base/system.h"

enum mr_event_kind {
    MR_EVENT_MESSAGE,    /* link: the payload came from the agent at the other end */
    MR_EVENT_LINK_DOWN,  /* link: its lanes are closed; the payload says why */
    MR_EVENT_RELEASED,   /* link: the other end has let go of our region `detail` */
    MR_EVENT_REVOKED,    /* peer: its region `detail` is gone */
    MR_EVENT_PARKED,     /* peer: transfers are waiting for a link */
    MR_EVENT_INBOX_FULL, /* letters of kind `detail` are being refused; the payload is a sender */
    MR_EVENT_DONE,       /* the cookie of a watched transfer */
};

struct mr_event {
    struct mr_list node;
    enum mr_event_kind kind;
    uint64_t subject, detail;
    size_t length;
    char payload[];
};

struct mr_events {
    pthread_mutex_t lock;
    struct mr_list pending;
    _Atomic size_t payload_bytes; /* posted and not yet taken */
    int bell;                     /* readable while events are pending */
};

bool mr_events_init(struct mr_events *events, struct mr_error *error);
void mr_events_close(struct mr_events *events); /* later events are dropped */
void mr_events_post(struct mr_events *events, enum mr_event_kind kind, uint64_t subject,
                    uint64_t detail, const void *payload, size_t length);
struct mr_event *mr_events_take(struct mr_events *events); /* the caller frees it */
