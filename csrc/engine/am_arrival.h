/* The receiving end of the active-message protocol (link/am.h). It checks a message that has come
 * from a control socket, acknowledges it, and puts it in the inbox. */
#pragma once

#include "link/link.h"

/* Only the monitor thread may call this. It returns false if the frame is malformed, or exceeds the
 * sender's credit. */
bool mesh_am_deliver(struct mesh_link *link, const char *body, uint32_t length);
