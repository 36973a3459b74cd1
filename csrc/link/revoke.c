#include "memory/remote_region.h"

#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "link/link.h"
#include "link/peer.h"

static void release_nothing(struct mesh_binding *binding)
{
    (void)binding;
}

static struct mesh_binding by_id_alone = {release_nothing};

static void unbind(struct mesh_remote *remote)
{
    if (remote->binding)
        remote->binding->release(remote->binding);
    remote->binding = NULL;
    atomic_store(&remote->is_current, false);
}

/* Does whatever was waiting for the last transfer to leave. */
static void settle(struct mesh_remote *remote)
{
    if (remote->users || !remote->revoked)
        return;
    unbind(remote);
    struct mesh_link *link = remote->peer->newest_link;
    if (remote->release_due && link)
        mesh_fence_release(link, remote->id);
    remote->release_due = false;
    if (!remote->refs) {
        free(remote->elements);
        free(remote->name);
        free(remote);
    }
}

static struct mesh_remote *find_or_add(struct mesh_peer *peer, uint64_t id)
{
    struct mesh_remote *remote = mesh_map_get(&peer->remotes, id);
    if (!remote) {
        remote = mesh_alloc_zeroed(sizeof *remote);
        *remote = (struct mesh_remote){.peer = peer, .id = id, .refs = 1};
        mesh_map_add(&peer->remotes, id, remote);
    }
    return remote;
}

struct mesh_remote *mesh_remote_adopt(struct mesh_peer *peer, uint64_t id, const char *name,
                                      uint64_t length, unsigned access)
{
    pthread_mutex_lock(&peer->lock);
    struct mesh_remote *remote = find_or_add(peer, id);
    if (!remote->name) {
        remote->name = mesh_alloc_copy(name, strlen(name) + 1);
        remote->length = length;
        remote->access = access;
    }
    remote->refs++;
    pthread_mutex_unlock(&peer->lock);
    return remote;
}

void mesh_remote_unref(struct mesh_remote *remote)
{
    struct mesh_peer *peer = remote->peer;
    pthread_mutex_lock(&peer->lock);
    remote->refs--;
    settle(remote);
    pthread_mutex_unlock(&peer->lock);
}

bool mesh_remote_bind(struct mesh_remote *remote, struct mesh_link *link, const void *grant,
                      size_t grant_length, struct mesh_error *error)
{
    if (!mesh_link_enter(link))
        return true;
    struct mesh_binding *binding =
        remote->access && link->transport->bind
            ? link->transport->bind(link, remote, grant, grant_length, error)
            : &by_id_alone;
    mesh_link_leave(link);
    if (!binding)
        return false;
    pthread_mutex_lock(&remote->peer->lock);
    bool wanted = !remote->binding && !remote->revoked && !atomic_load(&link->failed);
    if (wanted) {
        remote->binding = binding;
        atomic_store(&remote->is_current, true);
    }
    pthread_mutex_unlock(&remote->peer->lock);
    if (!wanted)
        binding->release(binding);
    return true;
}

void mesh_remote_revoke(struct mesh_link *link, uint64_t id)
{
    struct mesh_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    struct mesh_remote *remote = find_or_add(peer, id);
    remote->revoked = remote->release_due = true;
    atomic_store(&remote->is_current, false);
    mesh_events_post(&peer->engine->events, MESH_EVENT_REVOKED, peer->id, id, NULL, 0);
    if (remote->users)
        mesh_peer_purge_locked(peer);
    settle(remote);
    pthread_mutex_unlock(&peer->lock);
}

static void drop_from_table(struct mesh_remote *remote)
{
    remote->revoked = true;
    remote->refs--;
    settle(remote);
}

void mesh_remote_forget(struct mesh_peer *peer, uint64_t id)
{
    pthread_mutex_lock(&peer->lock);
    struct mesh_remote *remote = mesh_map_remove(&peer->remotes, id);
    if (remote)
        drop_from_table(remote);
    pthread_mutex_unlock(&peer->lock);
}

void mesh_remote_leave(struct mesh_remote *remote)
{
    remote->users--;
    settle(remote);
}

void mesh_remotes_unbind(struct mesh_peer *peer)
{
    for (size_t i = 0; i < peer->remotes.capacity; i++)
        if (peer->remotes.slots[i].value)
            unbind(peer->remotes.slots[i].value);
}

void mesh_remotes_forget(struct mesh_peer *peer)
{
    for (size_t i = 0; i < peer->remotes.capacity; i++)
        if (peer->remotes.slots[i].value)
            drop_from_table(peer->remotes.slots[i].value);
    mesh_map_clear(&peer->remotes);
}
