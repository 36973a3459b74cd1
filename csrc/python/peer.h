/* The Peer type, which wraps link/peer.h. */
#pragma once

#include "python/types.h"

extern PyType_Spec peer_spec;

/* Takes over the reference to `peer`. */
PyObject *wrap_peer(struct mesh_peer *peer, PyObject *alias);
struct mesh_peer *peer_of(PyObject *object);
