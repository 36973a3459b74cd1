"""A program that submits a write, a large send and a notification, and ends without waiting.

Its arguments are the control plane's URL, the agent's options as JSON, and how to end.
"""

import json
import multiprocessing
import sys
import threading

import numpy as np

import meshrdma

url, options, ending = sys.argv[1:]


def submit():
    agent = meshrdma.start_peer_agent(url, "sender", **json.loads(options))
    remote = agent.remote("stayer", "data")
    remote.write(np.ones(remote.shape, np.uint8), notify=b"written")
    agent.send("stayer", bytes([7]) * 2**21)
    agent.notify("late", b"hello")


def submit_after_the_main_thread():
    threading.Thread(target=lambda: (threading.main_thread().join(), submit())).start()


if ending in ("child", "late-child"):
    work = submit if ending == "child" else submit_after_the_main_thread
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
else:
    submit()
if ending == "crash":
    raise KeyboardInterrupt
