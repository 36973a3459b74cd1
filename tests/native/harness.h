/* An engine with one peer, for tests that drive the data plane without Python. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/inbox.h"
#include "engine/monitor.h"
#include "engine/submit.h"
#include "link/lease_use.h"
#include "link/link.h"
#include "link/peer.h"
#include "link/remotes.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                        \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline struct mesh_context *start_engine(unsigned threads)
{
    struct mesh_error error;
    struct mesh_context *context = mesh_engine_start(threads, 60 * MESH_SECOND, false, &error);
    CHECK(context);
    return context;
}

/* The region's bytes come from malloc, so that AddressSanitizer guards both ends. */
static inline struct mesh_region *add_region(struct mesh_context *context, size_t length,
                                             unsigned access, int fill)
{
    struct mesh_region model = {.name = "region",
                                .base = memset(malloc(length), fill, length),
                                .length = length,
                                .access = access,
                                .writable = true,
                                .arena_offset = -1};
    return mesh_region_add(&context->regions, &model);
}

static inline void remove_region(struct mesh_region *region)
{
    CHECK(mesh_region_retire(region, mesh_now() + 30 * MESH_SECOND));
    free(region->base);
    mesh_region_free(region);
}

static inline bool is_filled(const char *bytes, size_t length, int fill)
{
    return !length || (bytes[0] == (char)fill && !memcmp(bytes, bytes + 1, length - 1));
}

static inline void ignore_blocking(struct mesh_caller *caller)
{
    (void)caller;
}

/* Moves `count` pieces of `length` bytes, with a gap of `length` after each, from the two offsets
 * on. Returns null if the transfer was refused. It takes over `am`. That and `lease` may be null.
 */
static inline struct mesh_transfer *start_transfer(enum mesh_op op, struct mesh_region *local,
                                                   struct mesh_remote *remote, int64_t here,
                                                   int64_t there, int64_t length, size_t count,
                                                   struct mesh_am *am, uint64_t deadline,
                                                   const struct mesh_lease_id *lease)
{
    struct mesh_error error;
    struct mesh_caller caller = {ignore_blocking};
    struct mesh_transfer *transfer = mesh_transfer_new(NULL);
    transfer->am = am;
    transfer->deadline = deadline;
    transfer->lease = lease ? mesh_lease_use_new(*lease) : NULL;
    CHECK(mesh_plan_init(&transfer->plan, op, count, 1, &error));
    CHECK(mesh_plan_select(&transfer->plan, local, remote, &error));
    for (size_t i = 0; i < count; i++, here += 2 * length, there += 2 * length)
        CHECK(mesh_plan_add(&transfer->plan, i, 1, &here, &there, &length, 0, &error));
    if (mesh_transfer_start(transfer, remote->peer, &caller, &error))
        return transfer;
    mesh_transfer_unref(transfer);
    return NULL;
}

static inline void discard_link(struct mesh_link *link)
{
    mesh_link_fail(link, "the test is done with it");
    mesh_link_close(link);
    mesh_link_unref(link);
}

static inline void discard_events(struct mesh_context *context)
{
    for (struct mesh_event *event; (event = mesh_events_take(&context->events));)
        free(event);
}
