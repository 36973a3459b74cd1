"""A program that ends without `shutdown()` while transfers run in both directions.

Its arguments are the control plane's URL, the agent's options as JSON, and how to end.
"""

import json
import os
import sys
import threading

import numpy as np

import meshrdma

url, options, ending = sys.argv[1:]
agent = meshrdma.start_peer_agent(url, "leaver", **json.loads(options))
remote = agent.get_handle("data", "stayer")
local = agent.register_tensor("data", np.ones(remote.nbytes, np.uint8))
piece = (local, remote, 0, 0, remote.nbytes)
transfers = [agent.read("stayer", [piece] * 65536) for _ in range(2)]
transfers[0].add_done_callback(lambda transfer: None)

if ending == "waiting-thread":
    threading.Thread(target=transfers[1].exception, daemon=True).start()
if ending == "child-first":
    if not (child := os.fork()):
        sys.exit()  # This runs every exit handler and destructor.
    assert os.waitpid(child, 0)[1] == 0
    assert not any(transfer.done() for transfer in transfers)
    agent.read("stayer", [(local, remote, 0, 0, 8)]).wait()

print("ready", flush=True)
sys.stdin.read()
