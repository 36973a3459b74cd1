/* Accounts for writes and letters, so that a shutdown can finish them and report what was lost.
 * Any thread may call these. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mr_transfer;

/* The deliveries to one peer that have failed without the program having looked at them. */
struct mr_loss {
    struct mr_list node;
    uint64_t count;
    uint64_t excused;     /* of those, the ones begun before the program last looked at another */
    uint64_t known_since; /* the serial of the first that was begun after that */
    struct mr_error latest;
    char alias[]; /* empty for all the peers beyond the first few dozen */
};

struct mr_deliveries {
    _Atomic uint64_t begun, succeeded, failed;
    pthread_mutex_t lock; /* a leaf; guards what follows */
    struct mr_list losses;
    unsigned loss_count;
    bool is_closing; /* every failure counts from now on, seen or not */
};

void mr_deliveries_init(struct mr_deliveries *deliveries);
void mr_deliveries_free(struct mr_deliveries *deliveries);

void mr_deliveries_begin_closing(struct mr_deliveries *deliveries);

/* For a delivery that is about to start, and one that is about to be done. */
void mr_deliveries_begin(struct mr_deliveries *deliveries, struct mr_transfer *transfer);
void mr_deliveries_end(struct mr_deliveries *deliveries, struct mr_transfer *transfer);
/* For one that is done: the program has its error, which is then its own to handle. */
void mr_deliveries_acknowledge(struct mr_deliveries *deliveries, struct mr_transfer *transfer);
