"""Two hosts on one cable, and a search of everything that has crossed it."""

import base64
import collections
import contextlib
import socket
import struct

_ALL_PROTOCOLS, _IPV4 = 0x0003, b"\x08\x00"
_SOL_PACKET, _PACKET_STATISTICS, _SO_RCVBUFFORCE = 263, 6, 33
_ETHERNET_BYTES, _SYN = 14, 0x02
_ROOM = 2**28  # The kernel holds the whole capture, so no thread has to keep up with the traffic.


def joined_hosts(network):
    """Return two hosts that a veth joins. The first captures it from before it is up."""
    hosts = network.bare_host(), network.bare_host()
    hosts[0].ip(f"link add eth0 type veth peer name eth0 netns {hosts[1].pid}", "link set eth0 up")
    hosts[0].run(_begin_capture)
    for number, host in enumerate(hosts, 1):
        host.address = f"10.78.0.{number}"
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
    return hosts


def _begin_capture(it):
    it.capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
    it.capture.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _ROOM)
    it.capture.bind(("eth0", _ALL_PROTOCOLS))


def _end_capture(it):
    frames, room = [], memoryview(bytearray(2**20))
    with it.capture, contextlib.suppress(BlockingIOError):
        _, lost = struct.unpack("II", it.capture.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not lost, f"the capture has lost {lost} packets"
        while True:
            frames.append(bytes(room[: it.capture.recv_into(room)]))
    return frames


class Capture:
    """What the first of `joined_hosts` has seen: each TCP stream whole, and every other frame."""

    def __init__(self, host):
        self.streams = reassemble(host.run(_end_capture))
        self._bytes = b"".join(self.streams)
        self.nbytes = len(self._bytes)

    def shown(self, secrets):
        """Return the names of the `secrets` that have crossed the cable, in any spelling."""
        return {
            name
            for name, values in secrets.items()
            if any(each in self._bytes for value in values for each in spellings(value))
        }


def reassemble(frames):
    starts, segments, others = {}, collections.defaultdict(list), []
    for frame in frames:
        packet = frame[_ETHERNET_BYTES:]
        if frame[12:14] != _IPV4 or packet[9] != socket.IPPROTO_TCP:
            others.append(frame)
            continue
        segment = packet[4 * (packet[0] & 15) :]
        ends, number = packet[12:20] + segment[:4], int.from_bytes(segment[4:8])
        if segment[13] & _SYN:
            starts[ends] = number + 1
        elif data := segment[4 * (segment[12] >> 4) :]:
            segments[ends, starts[ends]].append(((number - starts[ends]) % 2**32, data))
    return [*map(_join, segments.values()), *others]


def _join(segments):
    stream = bytearray()
    for offset, data in sorted(segments):
        assert offset <= len(stream), "a stream has a gap"
        stream[offset : offset + len(data)] = data
    return bytes(stream)


def spellings(value):
    """Return a value as it is, in hex, and as it looks at each alignment within base64."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):  # Most secrets are kept as hex.
            return spellings(bytes.fromhex(value)) | spellings(value.encode())
        return spellings(value.encode())
    found = {value, value.hex().encode(), value.hex().upper().encode()}
    for skipped in range(3):
        groups = value[skipped:][: (len(value) - skipped) // 3 * 3]
        found |= {base64.b64encode(groups), base64.urlsafe_b64encode(groups)}
    return {each for each in found if len(each) >= 8}  # A shorter one could occur by chance.
