"""Mooncake's transfer engine over TCP, with peer-to-peer handshakes and no metadata server."""

from mooncake.engine import TransferEngine

from ..cases import Case
from ..timing import Call
from . import Endpoint, Params, Setup


class MooncakeEndpoint(Endpoint):
    def __init__(self, setup: Setup) -> None:
        self._engine = TransferEngine()
        if status := self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise _failure("initialize", status)
        self.buffers = setup.allocate()
        for buffer in self.buffers.values():
            if status := self._engine.register_memory(buffer.ctypes.data, buffer.nbytes):
                raise _failure("register_memory", status)

    def params(self) -> Params:
        return {"name": f"127.0.0.1:{self._engine.get_rpc_port()}", "addresses": self.addresses()}

    def connect(self, peer: Params) -> None:
        self._peer = peer

    def prepare(self, case: Case) -> Call:
        engine, peer, size = self._engine, self._peer["name"], case.size
        local, remote = self.addresses()[case.region], self._peer["addresses"][case.region]
        move = engine.transfer_sync_read if case.direction == "read" else engine.transfer_sync_write
        local_offsets, remote_offsets = case.offsets()
        lengths = [size] * case.pieces

        def transfer() -> None:
            if status := move(peer, local, remote, size):
                raise _failure(case.direction, status)

        def read_batch() -> None:
            to, origin = (local_offsets + local).tolist(), (remote_offsets + remote).tolist()
            if status := engine.batch_transfer_sync_read(peer, to, origin, lengths):
                raise _failure("batch read", status)

        return transfer if case.pieces == 1 else read_batch

    def close(self) -> None:
        for address in self.addresses().values():
            if status := self._engine.unregister_memory(address):
                raise _failure("unregister_memory", status)


def _failure(call: str, status: int) -> RuntimeError:
    return RuntimeError(f"Mooncake's {call} returned {status}")


open_endpoint = MooncakeEndpoint
