/* A peer's table of remote regions: adding them, unpacking their rkeys, and revoking them. */
#pragma once

#include "memory/remote_region.h"

struct mesh_link;

/* Finds or adds the remote region. Returns a reference for a handle, which must itself keep the
 * peer alive. */
struct mesh_remote *mesh_remote_adopt(struct mesh_peer *peer, uint64_t id, const char *name,
                                      uint64_t length, unsigned access);
void mesh_remote_unref(struct mesh_remote *remote);

/* Unpacks the rkey that the owner packed, for use on `link`. Does nothing if the link has
 * failed. */
bool mesh_remote_unpack_rkey(struct mesh_remote *remote, struct mesh_link *link, const void *packed,
                             size_t packed_length, struct mesh_error *error);

/* Fails the waiting transfers that need the region, and tells the owner once the others have
 * finished. The id stays in the table, as revoked, until mesh_remote_forget, because its packed
 * rkey may still be on its way through the agent's Python code. */
void mesh_remote_revoke(struct mesh_link *link, uint64_t id);
void mesh_remote_forget(struct mesh_peer *peer, uint64_t id);

/* These need the peer's lock. */
void mesh_remote_release(struct mesh_remote *remote);
/* Answers a revocation, if one waits and no transfer can reach the region any more. */
void mesh_remote_answer_revocation(struct mesh_remote *remote);
void mesh_remotes_drop_rkeys(struct mesh_peer *peer);
void mesh_remotes_forget(struct mesh_peer *peer);
