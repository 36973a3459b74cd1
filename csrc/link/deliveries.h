/* A delivery is a write or an outgoing active message. This file counts them, so that a shutdown
 * can wait for them and report the ones that failed unnoticed. Any thread may call these
 * functions. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_transfer;

/* The deliveries to one peer that have failed without the program having looked at their errors. */
struct mesh_loss {
    struct mesh_list node;
    uint64_t count;
    uint64_t excused;     /* how many of them began before the program last saw such an error */
    uint64_t known_since; /* the serial number of the first delivery that began after that */
    struct mesh_error latest;
    char alias[]; /* empty in the one entry for all the peers beyond the first few dozen */
};

struct mesh_deliveries {
    _Atomic uint64_t begun, succeeded, failed;
    pthread_mutex_t lock; /* a leaf lock, which guards what follows */
    struct mesh_list losses;
    unsigned loss_count;
    bool is_closing; /* From now on every failure counts, whether the program sees it or not. */
};

void mesh_deliveries_init(struct mesh_deliveries *deliveries);
void mesh_deliveries_begin_closing(struct mesh_deliveries *deliveries);

/* Call the first just before a delivery starts, and the second just before it is done. */
void mesh_deliveries_begin(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer);
void mesh_deliveries_end(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer);
/* Records that the program has seen a failed delivery's error, which it must now handle itself. */
void mesh_deliveries_acknowledge(struct mesh_deliveries *deliveries,
                                 struct mesh_transfer *transfer);
