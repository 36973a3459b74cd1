/* An engine with one peer, for tests that drive the data plane without Python. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/engine.h"
#include "core/link.h"
#include "core/peer.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                        \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline struct mr_engine *start_engine(unsigned threads)
{
    struct mr_error error;
    struct mr_engine *engine = mr_engine_start(threads, 60 * MR_SECOND, &error);
    CHECK(engine);
    return engine;
}

/* Its bytes come from malloc, so that AddressSanitizer guards both ends. */
static inline struct mr_region *add_region(struct mr_engine *engine, size_t length, unsigned access,
                                           int fill)
{
    struct mr_region model = {.name = "region",
                              .base = memset(malloc(length), fill, length),
                              .length = length,
                              .access = access,
                              .writable = true,
                              .arena_offset = -1};
    return mr_region_add(&engine->regions, &model);
}

static inline void remove_region(struct mr_region *region)
{
    CHECK(mr_region_retire(region, mr_now() + 30 * MR_SECOND));
    free(region->base);
    mr_region_free(region);
}

static inline bool is_filled(const char *bytes, size_t length, int fill)
{
    return !length || (bytes[0] == (char)fill && !memcmp(bytes, bytes + 1, length - 1));
}

static inline void ignore_blocking(struct mr_caller *caller)
{
    (void)caller;
}

/* Moves `count` pieces of `length` bytes, at every other multiple of that from the two offsets.
 * Null if it was refused. It takes over `letter`, which may be null. */
static inline struct mr_transfer *start_transfer(enum mr_op op, struct mr_region *local,
                                                 struct mr_remote *remote, int64_t here,
                                                 int64_t there, int64_t length, size_t count,
                                                 struct mr_letter *letter, uint64_t deadline)
{
    struct mr_error error;
    struct mr_caller caller = {ignore_blocking};
    struct mr_transfer *transfer = mr_transfer_new();
    transfer->letter = letter;
    transfer->deadline = deadline;
    CHECK(mr_plan_init(&transfer->plan, op, count, 1, &error));
    CHECK(mr_plan_select(&transfer->plan, local, remote, &error));
    for (size_t i = 0; i < count; i++, here += 2 * length, there += 2 * length)
        CHECK(mr_plan_add(&transfer->plan, i, 1, &here, &there, &length, 0, &error));
    if (mr_transfer_start(transfer, remote->peer, &caller, &error))
        return transfer;
    mr_transfer_unref(transfer);
    return NULL;
}

static inline void discard_link(struct mr_link *link)
{
    mr_link_fail(link, "the test is done with it");
    mr_link_close(link);
    mr_link_unref(link);
}

static inline void discard_events(struct mr_engine *engine)
{
    for (struct mr_event *event; (event = mr_events_take(&engine->events));)
        free(event);
}
