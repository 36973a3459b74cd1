/* Makes the Transfer of a join, which keeps the Transfers of its parts for their results. */
#pragma once

#include "python/types.h"

PyObject *engine_join(EngineObject *self, PyObject *arguments);
/* Returns the Peers and aliases that a transfer, or any part of it, is with. */
PyObject *transfer_peers(TransferObject *self, void *unused);
/* Handles MESH_EVENT_UNWANTED. */
void cancel_unwanted(EngineObject *engine, uint64_t cookie);

static inline Py_ssize_t part_count(TransferObject *self)
{
    return self->parts ? Py_SIZE(self->parts) : 0;
}

static inline TransferObject *part_at(TransferObject *self, Py_ssize_t index)
{
    return (TransferObject *)PyTuple_GetItem(self->parts, index);
}
