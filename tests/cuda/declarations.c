/* Compiles only if csrc/cuda/api.h agrees with NVIDIA's cuda.h. */
#include <cuda.h>

#include "cuda/api.h"

#define SAME_NUMBER(name, value) _Static_assert(name == (value), #name);
MESH_CUDA_CONSTANTS(SAME_NUMBER)

#define SAME_FIELD(ours, field, theirs, their_field)                                               \
    _Static_assert(offsetof(struct ours, field) == offsetof(theirs, their_field) &&                \
                       sizeof((struct ours){0}).field == sizeof((theirs){0}).their_field,          \
                   #their_field);
#define SAME_SIDE(side, prefix)                                                                    \
    SAME_FIELD(cu_copy_2d, side.x, CUDA_MEMCPY2D, prefix##XInBytes)                                \
    SAME_FIELD(cu_copy_2d, side.y, CUDA_MEMCPY2D, prefix##Y)                                       \
    SAME_FIELD(cu_copy_2d, side.memory_type, CUDA_MEMCPY2D, prefix##MemoryType)                    \
    SAME_FIELD(cu_copy_2d, side.device, CUDA_MEMCPY2D, prefix##Device)                             \
    SAME_FIELD(cu_copy_2d, side.pitch, CUDA_MEMCPY2D, prefix##Pitch)
SAME_SIDE(source, src)
SAME_SIDE(target, dst)
SAME_FIELD(cu_copy_2d, width, CUDA_MEMCPY2D, WidthInBytes)
SAME_FIELD(cu_copy_2d, height, CUDA_MEMCPY2D, Height)
SAME_FIELD(cu_copy_attributes, source_order, CUmemcpyAttributes, srcAccessOrder)
SAME_FIELD(cu_copy_attributes, flags, CUmemcpyAttributes, flags)
_Static_assert(sizeof(struct cu_copy_2d) == sizeof(CUDA_MEMCPY2D), "CUDA_MEMCPY2D");
_Static_assert(sizeof(struct cu_copy_attributes) == sizeof(CUmemcpyAttributes), "attributes");
_Static_assert(sizeof(struct cu_ipc_handle) == sizeof(CUipcMemHandle), "CUipcMemHandle");

/* Their layouts being equal, the structures may stand for each other in the signatures. */
#define cu_copy_2d CUDA_MEMCPY2D_st
#define cu_copy_attributes CUmemcpyAttributes_st
#define cu_ipc_handle CUipcMemHandle_st
#define SAME_CALL(name, ...)                                                                       \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), cu_enum(__VA_ARGS__)), #name);
MESH_CUDA_CALLS(SAME_CALL, SAME_CALL)
