"""A program written for DLSlime's `PeerAgent`, in which only the import has changed.

Two processes connect. One reads the other's buffer, doubles it, and writes it back with an
immediate. The program starts a control plane of its own, in place of `dlslime-ctrl` and Redis.
"""

import multiprocessing

import numpy as np

import ctrlplane
from meshrdma.integrations.dlslime import PeerAgent  # was: from dlslime import PeerAgent

COUNT = 1024


def worker(ctrl_url: str) -> None:
    with PeerAgent(ctrl_url=ctrl_url, alias="worker") as agent:
        scratch = np.zeros(COUNT, np.float32)
        agent.register_memory_region("scratch", scratch.ctypes.data, 0, scratch.nbytes)
        agent.connect_to("owner", ib_port=1, qp_num=1).wait()

        info = agent.get_mr_info("owner", "values")
        assert info is not None
        assign = [("scratch", "values", 0, 0, info["length"])]
        agent.read("owner", assign).wait()
        scratch *= 2
        agent.write_with_imm("owner", assign, imm_data=42).wait()


def main() -> None:
    with ctrlplane.embedded() as ctrl, PeerAgent(ctrl_url=ctrl.url, alias="owner") as agent:
        values = np.arange(COUNT, dtype=np.float32)
        agent.register_memory_region("values", values.ctypes.data, 0, values.nbytes)
        process = multiprocessing.get_context("spawn").Process(target=worker, args=(ctrl.url,))
        process.start()
        agent.connect_to("worker", ib_port=1, qp_num=1).wait()

        arrival = agent.imm_recv("worker")
        arrival.wait()
        process.join()
        assert process.exitcode == 0
        assert np.array_equal(values, 2 * np.arange(COUNT))
        print(f"verified {COUNT} doubled values, which came with immediate {arrival.imm_data()}")


if __name__ == "__main__":
    main()
