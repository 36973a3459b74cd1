/* What happens when a transfer ends and no thread is blocked on it. Its listeners are called. If it
 * is an orphan, which is a transfer that the program has dropped while under way, its tensors are
 * released. The GIL makes each step here atomic. */
#pragma once

#include "python/types.h"

/* Returns true if the transfer is under way and has tensors. The engine then takes over the
 * reference to its `struct mesh_transfer`. */
bool adopt_orphan(TransferObject *self);
/* Commits a ROLE_RECEIVE that is done and has been dropped, and ends its claim. */
void commit_dropped_receive(struct mesh_transfer *receive);
void announce_done(EngineObject *engine, uint64_t cookie);
PyObject *transfer_listen(TransferObject *self, PyObject *listener);
PyObject *transfer_unlisten(TransferObject *self, PyObject *listener);
