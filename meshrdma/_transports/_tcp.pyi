from meshrdma._core import Link, Peer, TlsSession

_Socket = tuple[int, TlsSession | None]

def open_link(peer: Peer, outbound_inbound: list[tuple[_Socket, _Socket]], /) -> Link: ...
