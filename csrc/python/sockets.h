/* Sends and receives on a socket, and counts descriptors, while a link is being set up.
 *
 * These calls never block, so they keep the GIL. Python's own release it, and beside a busy thread
 * each of a set-up's dozens of calls would then wait milliseconds to get it back. */
#pragma once

#include "python/api.h"

extern PyMethodDef socket_functions[];
