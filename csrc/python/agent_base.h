/* The type AgentBase, from which PeerAgent inherits `read` and `write`. They are written in C
 * because a Python frame would be a third of the time of a small read on one host. */
#pragma once

#include "python/api.h"

extern PyType_Spec agent_base_spec;
