"""Waits for an asyncio event with a timeout, cheaply."""

import asyncio


async def wait_for(event: asyncio.Event, timeout: float) -> None:
    """Wait for the event. A timeout sets it too, which is far cheaper than a cancellation."""
    timer = asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
