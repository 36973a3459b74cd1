#include "core/remote.h"

#include <stdlib.h>
#include <string.h>

#include "core/engine.h"
#include "core/link.h"
#include "core/peer.h"

static void release_nothing(struct mr_binding *binding)
{
    (void)binding;
}

static struct mr_binding by_id_alone = {release_nothing};

static void unbind(struct mr_remote *remote)
{
    if (remote->binding)
        remote->binding->release(remote->binding);
    remote->binding = NULL;
    atomic_store(&remote->is_current, false);
}

/* Does whatever was waiting for the last transfer to leave. */
static void settle(struct mr_remote *remote)
{
    if (remote->users || !remote->revoked)
        return;
    unbind(remote);
    struct mr_link *link = remote->peer->newest_link;
    if (remote->release_due && link)
        mr_fence_release(link, remote->id);
    remote->release_due = false;
    if (!remote->refs) {
        free(remote->elements);
        free(remote->name);
        free(remote);
    }
}

static struct mr_remote *find_or_add(struct mr_peer *peer, uint64_t id)
{
    struct mr_remote *remote = mr_map_get(&peer->remotes, id);
    if (!remote) {
        remote = mr_alloc_zeroed(sizeof *remote);
        *remote = (struct mr_remote){.peer = peer, .id = id, .refs = 1};
        mr_map_add(&peer->remotes, id, remote);
    }
    return remote;
}

struct mr_remote *mr_remote_adopt(struct mr_peer *peer, uint64_t id, const char *name,
                                  uint64_t length, unsigned access)
{
    pthread_mutex_lock(&peer->lock);
    struct mr_remote *remote = find_or_add(peer, id);
    if (!remote->name) {
        remote->name = mr_alloc_copy(name, strlen(name) + 1);
        remote->length = length;
        remote->access = access;
    }
    remote->refs++;
    pthread_mutex_unlock(&peer->lock);
    return remote;
}

void mr_remote_unref(struct mr_remote *remote)
{
    struct mr_peer *peer = remote->peer;
    pthread_mutex_lock(&peer->lock);
    remote->refs--;
    settle(remote);
    pthread_mutex_unlock(&peer->lock);
}

bool mr_remote_bind(struct mr_remote *remote, struct mr_link *link, const void *grant,
                    size_t grant_length, struct mr_error *error)
{
    if (!mr_link_enter(link))
        return true;
    struct mr_binding *binding =
        remote->access && link->transport->bind
            ? link->transport->bind(link, remote, grant, grant_length, error)
            : &by_id_alone;
    mr_link_leave(link);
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

void mr_remote_revoke(struct mr_link *link, uint64_t id)
{
    struct mr_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    struct mr_remote *remote = find_or_add(peer, id);
    remote->revoked = remote->release_due = true;
    atomic_store(&remote->is_current, false);
    mr_events_post(&peer->engine->events, MR_EVENT_REVOKED, peer->id, id, NULL, 0);
    if (remote->users)
        mr_peer_purge_locked(peer);
    settle(remote);
    pthread_mutex_unlock(&peer->lock);
}

static void drop_from_table(struct mr_remote *remote)
{
    remote->revoked = true;
    remote->refs--;
    settle(remote);
}

void mr_remote_forget(struct mr_peer *peer, uint64_t id)
{
    pthread_mutex_lock(&peer->lock);
    struct mr_remote *remote = mr_map_remove(&peer->remotes, id);
    if (remote)
        drop_from_table(remote);
    pthread_mutex_unlock(&peer->lock);
}

void mr_remote_leave(struct mr_remote *remote)
{
    remote->users--;
    settle(remote);
}

void mr_remotes_unbind(struct mr_peer *peer)
{
    for (size_t i = 0; i < peer->remotes.capacity; i++)
        if (peer->remotes.slots[i].value)
            unbind(peer->remotes.slots[i].value);
}

void mr_remotes_forget(struct mr_peer *peer)
{
    for (size_t i = 0; i < peer->remotes.capacity; i++)
        if (peer->remotes.slots[i].value)
            drop_from_table(peer->remotes.slots[i].value);
    mr_map_clear(&peer->remotes);
}
