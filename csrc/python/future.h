/* Futures: Transfer objects that the agent's Python code completes. */
#pragma once

#include "python/types.h"

PyObject *engine_new_future(EngineObject *self, PyObject *arguments);
PyObject *transfer_finish(TransferObject *self, PyObject *arguments);
PyObject *undo_fetch(TransferObject *self);
