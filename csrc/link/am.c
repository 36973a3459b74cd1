#include "link/am.h"

#include <stdlib.h>

#include "base/copy.h"
#include "link/peer.h"

_Static_assert(offsetof(struct mesh_am, payload) ==
                   offsetof(struct mesh_am, envelope) + sizeof(struct mesh_am_header),
               "the envelope and the payload are sent as one");

struct mesh_am *mesh_am_new(struct mesh_am_header envelope, const void *payload, uint32_t length)
{
    struct mesh_am *am = malloc(sizeof *am + length);
    if (!am)
        return NULL;
    *am = (struct mesh_am){.length = length, .envelope = envelope};
    mesh_list_init(&am->node);
    if (length)
        mesh_copy(am->payload, payload, length);
    return am;
}

void mesh_am_free(struct mesh_am *am)
{
    if (am && am->sender)
        mesh_peer_unref(am->sender);
    if (am)
        free(am->fetched);
    free(am);
}
