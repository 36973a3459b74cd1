/* Accounts for writes and letters, so that a shutdown can finish them and report what was lost.
 * Any thread may call these. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_transfer;

/* The deliveries to one peer that have failed without the program having looked at them. */
struct mesh_loss {
    struct mesh_list node;
    uint64_t count;
    uint64_t excused;     /* of those, the ones begun before the program last looked at another */
    uint64_t known_since; /* the serial of the first that was begun after that */
    struct mesh_error latest;
    char alias[]; /* empty for all the peers beyond the first few dozen */
};

struct mesh_deliveries {
    _Atomic uint64_t begun, succeeded, failed;
    pthread_mutex_t lock; /* a leaf; guards what follows */
    struct mesh_list losses;
    unsigned loss_count;
    bool is_closing; /* every failure counts from now on, seen or not */
};

void mesh_deliveries_init(struct mesh_deliveries *deliveries);
void mesh_deliveries_free(struct mesh_deliveries *deliveries);

void mesh_deliveries_begin_closing(struct mesh_deliveries *deliveries);

/* For a delivery that is about to start, and one that is about to be done. */
void mesh_deliveries_begin(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer);
void mesh_deliveries_end(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer);
/* For one that is done: the program has its error, which is then its own to handle. */
void mesh_deliveries_acknowledge(struct mesh_deliveries *deliveries,
                                 struct mesh_transfer *transfer);
