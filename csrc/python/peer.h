/* The Peer type, which wraps link/peer.h. */
#pragma once

#include "python/types.h"

extern PyType_Spec peer_spec;

PyObject *engine_new_peer(EngineObject *engine, PyObject *alias);
struct mesh_peer *peer_of(PyObject *object);
