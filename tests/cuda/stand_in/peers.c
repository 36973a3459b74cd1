/* Peer access between the GPUs of the stand-in driver. */
#include "stand_in.h"

static atomic_bool is_enabled[DEVICES][DEVICES];

static bool are_peers(int device, int other)
{
    return device != other && device != ISOLATED_DEVICE && other != ISOLATED_DEVICE;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice other)
{
    REQUIRE(is_device(device) && is_device(other), INVALID_DEVICE);
    *can = are_peers(device - DEVICES, other - DEVICES);
    return CUDA_SUCCESS;
}

bool enable_peer(int device)
{
    int here = current_context()->device;
    return here == device || (is_enabled[here][device] = are_peers(here, device));
}

CUresult cuCtxEnablePeerAccess(CUcontext other, unsigned flags)
{
    REQUIRE(current_context() && other && other != current_context(), INVALID_CONTEXT);
    REQUIRE(!flags, INVALID_VALUE);
    REQUIRE(is_safe(NULL, NULL), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!is_enabled[current_context()->device][other->device], PEER_ACCESS_ALREADY_ENABLED);
    REQUIRE(enable_peer(other->device), PEER_ACCESS_UNSUPPORTED);
    return CUDA_SUCCESS;
}

/* Enabling peer access does not map remappable memory, so only the peer copy reaches that. */
bool route_copy(CUdeviceptr target, CUdeviceptr source, bool is_peer_copy)
{
    int to = device_of(target), from = device_of(source), here = current_context()->device;
    if (to < 0 || from < 0 || to == from)
        return true;
    if (stand_in_settings.is_remappable && !is_peer_copy)
        return false;
    if (!is_enabled[here][here == to ? from : to])
        stand_in_counters.copies_through_host++;
    return true;
}
