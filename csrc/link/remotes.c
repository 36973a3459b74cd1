#include "link/remotes.h"

#include <stdlib.h>
#include <string.h>

#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

static void release_nothing(struct mesh_rkey *rkey)
{
    (void)rkey;
}

static struct mesh_rkey empty_rkey = {.release = release_nothing};

static void drop_rkey(struct mesh_remote *remote)
{
    if (remote->rkey)
        remote->rkey->release(remote->rkey);
    remote->rkey = NULL;
    atomic_store(&remote->is_current, false);
}

void mesh_remote_answer_revocation(struct mesh_remote *remote)
{
    if (!remote->release_due || (remote->users && remote->users > mesh_pinning_count_users(remote)))
        return;
    remote->release_due = false;
    if (remote->peer->newest_link)
        mesh_fence_release(remote->peer->newest_link, remote->id);
}

/* Once a revoked region has no users, drops its rkey, and frees it if no reference is left. */
static void try_release(struct mesh_remote *remote)
{
    if (!remote->revoked)
        return;
    if (!remote->users)
        drop_rkey(remote); /* This comes first, as it may hold back the answer. */
    mesh_remote_answer_revocation(remote);
    if (!remote->users && !remote->refs) {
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
        *remote =
            (struct mesh_remote){.peer = peer, .peer_alias = peer->alias, .id = id, .refs = 1};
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
    try_release(remote);
    pthread_mutex_unlock(&peer->lock);
}

bool mesh_remote_unpack_rkey(struct mesh_remote *remote, struct mesh_link *link, const void *packed,
                             size_t packed_length, struct mesh_error *error)
{
    if (!mesh_link_acquire(link))
        return true;
    struct mesh_rkey *rkey =
        remote->access && link->transport->unpack_rkey
            ? link->transport->unpack_rkey(link, remote, packed, packed_length, error)
            : &empty_rkey;
    mesh_link_release(link);
    if (!rkey)
        return false;
    pthread_mutex_lock(&remote->peer->lock);
    bool wanted = !remote->rkey && !remote->revoked && !atomic_load(&link->failed);
    if (wanted) {
        remote->rkey = rkey;
        remote->needs_remap_check |= rkey->needs_remap_check;
        atomic_store(&remote->is_current, true);
    }
    pthread_mutex_unlock(&remote->peer->lock);
    if (!wanted)
        rkey->release(rkey);
    return true;
}

void mesh_remote_revoke(struct mesh_link *link, uint64_t id)
{
    struct mesh_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    struct mesh_remote *remote = find_or_add(peer, id);
    remote->revoked = remote->release_due = true;
    atomic_store(&remote->is_current, false);
    mesh_events_post(&peer->context->events, MESH_EVENT_REVOKED, peer->id, id, NULL, 0);
    if (remote->users)
        mesh_peer_purge_locked(peer);
    try_release(remote);
    pthread_mutex_unlock(&peer->lock);
}

static void drop_from_table(struct mesh_remote *remote)
{
    remote->revoked = true;
    remote->refs--;
    try_release(remote);
}

void mesh_remote_forget(struct mesh_peer *peer, uint64_t id)
{
    pthread_mutex_lock(&peer->lock);
    struct mesh_remote *remote = mesh_map_remove(&peer->remotes, id);
    if (remote)
        drop_from_table(remote);
    pthread_mutex_unlock(&peer->lock);
}

void mesh_remote_release(struct mesh_remote *remote)
{
    remote->users--;
    try_release(remote);
}

void mesh_remotes_drop_rkeys(struct mesh_peer *peer)
{
    for (size_t i = 0; i < peer->remotes.capacity; i++)
        if (peer->remotes.slots[i].value)
            drop_rkey(peer->remotes.slots[i].value);
}

void mesh_remotes_forget(struct mesh_peer *peer)
{
    for (size_t i = 0; i < peer->remotes.capacity; i++)
        if (peer->remotes.slots[i].value)
            drop_from_table(peer->remotes.slots[i].value);
    mesh_map_clear(&peer->remotes);
}
