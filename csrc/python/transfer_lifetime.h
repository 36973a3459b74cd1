/* Creates and destroys Transfer objects. */
#pragma once

#include "python/types.h"

/* The same as mesh_transfer_new, but it reuses memory and needs the GIL. */
struct mesh_transfer *new_transfer(void);
/* Takes over the reference to `transfer`, which is null if there was nothing to do. */
TransferObject *wrap_transfer(EngineObject *engine, struct mesh_transfer *transfer);
/* Makes a receive, a join or a future. */
TransferObject *new_peerless_transfer(EngineObject *engine, enum transfer_role role);

void transfer_dealloc(TransferObject *self);
int transfer_traverse(TransferObject *self, visitproc visit, void *arg);
