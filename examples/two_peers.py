"""One process reads and writes another's tensor, while the owner runs no Python code for it."""

import multiprocessing

import numpy as np

import ctrlplane
import meshrdma


def owner(url, pipe):
    weights = np.arange(1024, dtype=np.float32)
    with meshrdma.start_peer_agent(url, alias="owner") as agent:
        agent.register_tensor("weights", weights)
        pipe.send("registered")
        pipe.recv()  # The transfers happen while the owner waits here.
        pipe.send(weights)


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    with ctrlplane.embedded() as ctrl, meshrdma.start_peer_agent(ctrl.url) as agent:
        spawn.Process(target=owner, args=(ctrl.url, theirs), daemon=True).start()
        theirs.close()
        pipe.recv()

        copy = np.zeros(1024, dtype=np.float32)
        local = agent.register_tensor("copy", copy)
        remote = agent.get_handle("weights", "owner")
        # The three numbers are the remote offset, the local offset and the length.
        whole = [(local, remote, 0, 0, copy.nbytes)]

        agent.read("owner", whole).wait()
        assert np.array_equal(copy, np.arange(1024))

        copy *= 2
        agent.write("owner", whole).wait()
        print("read and wrote 4 KiB over", agent.query_connection("owner").transport)
        pipe.send("written")
        assert np.array_equal(pipe.recv(), copy)
        print("verified")
