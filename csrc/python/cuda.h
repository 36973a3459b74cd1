/* The CUDA functions that the agent needs outside a lane: devices, their memory, and streams. */
#pragma once

#include "python/types.h"

struct mesh_cuda_event;

extern PyMethodDef cuda_functions[];
/* Records a CUDA event on `stream`, or if that is None, on the current stream of each of `gpus`. */
bool record_on_streams(PyObject *stream, uint32_t gpus, struct mesh_cuda_event **cuda_events);
