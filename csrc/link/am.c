#include "link/am.h"

#include <stdlib.h>

#include "base/cpu_quirks.h"
#include "link/link.h"
#include "link/peer.h"

_Static_assert(offsetof(struct mesh_am, payload) ==
                   offsetof(struct mesh_am, header) + sizeof(struct mesh_am_header),
               "the header and the payload are sent as one");

struct mesh_am *mesh_am_new(struct mesh_am_header header, const void *payload, uint32_t length)
{
    struct mesh_am *am = malloc(sizeof *am + length);
    if (!am)
        return NULL;
    *am = (struct mesh_am){.length = length, .header = header};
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

bool mesh_am_take_credit(struct mesh_link *link, const struct mesh_am *am)
{
    uint32_t *taken = &link->credit_taken[am->header.kind];
    pthread_mutex_lock(&link->peer->lock);
    bool fits = (*taken += mesh_am_cost(am)) <= MESH_AM_WINDOW;
    pthread_mutex_unlock(&link->peer->lock);
    return fits;
}

/* Credit goes back in batches, but early enough that the largest message always comes to fit. */
struct mesh_am *mesh_am_return_credit(struct mesh_am *am)
{
    struct mesh_peer *peer = am->sender;
    uint32_t kind = (uint32_t)am->header.kind;
    pthread_mutex_lock(&peer->lock);
    struct mesh_link *link = peer->newest_link;
    if (link && link->id == am->link_id &&
        (link->credit_owed[kind] += mesh_am_cost(am)) >= MESH_AM_WINDOW / 4) {
        struct mesh_credit credit = {kind, link->credit_owed[kind]};
        link->credit_taken[kind] -= credit.bytes;
        link->credit_owed[kind] = 0;
        mesh_control_send(&link->control, MESH_FRAME_CREDIT, &credit, sizeof credit);
    }
    pthread_mutex_unlock(&peer->lock);
    am->link_id = 0;
    return am;
}
