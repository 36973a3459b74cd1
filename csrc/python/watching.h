/* What happens when a transfer ends and no thread is blocked on it. Its listeners are called. If it
 * is an orphan, which is a transfer that the program has dropped while under way, its tensors are
 * released. The GIL makes each step here atomic. */
#pragma once

#include "python/types.h"

bool adopt_orphan(TransferObject *self); /* if true, it has taken over the `struct mesh_transfer` */
void commit_dropped_receive(struct mesh_transfer *receive); /* of a message, once it is done */
void announce_done(EngineObject *engine, uint64_t cookie);
PyObject *transfer_listen(TransferObject *self, PyObject *listener);
PyObject *transfer_unlisten(TransferObject *self, PyObject *listener);

/* A caller that gives up the GIL only when told to. */
