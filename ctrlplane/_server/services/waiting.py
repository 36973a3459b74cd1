import asyncio


async def wait_for(event: asyncio.Event, timeout: float) -> None:
    """Sets the event itself when the time runs out, which is far cheaper than a cancellation."""
    timer = asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
