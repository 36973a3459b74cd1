"""Turns a socket into a link's authenticated control socket, and negotiates over it.

Every TCP socket between two agents passes through these steps.

1. `channel.SetupSocket.connect` opens it at the dialler, the end that connects, and
   `listener.Listener` accepts it at the other end, the acceptor.
2. On a control socket, `auth` authenticates both ends and derives a key for the link. If
   `encryption` says so, TLS begins there, with a pre-shared key that comes from the link's.
3. `negotiation.Setup` lets a transport build the link's lanes. The lanes of tcp are sockets too:
   `_transports/tcp.py` opens them to the same port, starts TLS on them, and hands them to C.
4. `_links/dialling.py` drives these steps, and its `start_link` hands the control socket to C.
   From then on csrc/link/control.c does all the reading and writing.

Two agents of one user on one host make the same handshake over a Unix socket (`same_host`).
"""
