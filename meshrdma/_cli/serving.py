"""Keeps a command's agent serving another host."""

import signal

import meshrdma


def serve_until_stopped(agent: meshrdma.PeerAgent, instruction: str) -> None:
    """Return after SIGINT, SIGTERM, `ctrlplane stop` or `drain`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(f"Serving. {instruction}", flush=True)
        # A wait without a timeout would miss a signal that another thread receives.
        while not agent.wait_stopped(1):
            pass
    except KeyboardInterrupt:
        pass
    print("Stopped.")
