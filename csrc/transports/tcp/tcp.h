/* The tcp transport: a bytestream lane on each of a link's data sockets.
 *
 * A socket carries one end's requests and the other's replies. Each direction has one socket for
 * small transfers, so that they never queue behind large ones, and one or more for the rest. The
 * bytes go through tls/session.h. */
#pragma once

#include "link/link.h"
#include "tls/session.h"

struct mesh_link *mesh_tcp_link_new(struct mesh_peer *peer);

struct mesh_tcp_socket {
    int fd;
    struct mesh_tls *tls; /* null unless the socket is encrypted */
};

/* `outbound` carries our requests and `inbound` the peer's. The first pair is the express one.
 * The link keeps duplicates of the descriptors, and takes over the sessions even if this fails. */
bool mesh_tcp_add_sockets(struct mesh_link *link, struct mesh_tcp_socket outbound,
                          struct mesh_tcp_socket inbound, struct mesh_error *error);
