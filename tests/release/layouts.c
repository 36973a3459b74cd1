/* Prints the layouts and numbers that two agents must agree on. */
#include <stdio.h>

#include "bytestream/wire.h"
#include "link/am.h"
#include "link/black_hole.h"
#include "link/control.h"
#include "link/heartbeat.h"
#include "link/lease_protocol.h"
#include "link/remap_check.h"
#include "transports/shm/shm.h"

#define SIZE(name) printf("struct %s: %zu bytes\n", #name, sizeof(struct name))
#define FIELD(name, field) printf("%s.%s at %zu\n", #name, #field, offsetof(struct name, field))
#define NUMBER(name) printf("%s = %d\n", #name, name)

int main(void)
{
    SIZE(mesh_wire_request), FIELD(mesh_wire_request, stride_runs),
        FIELD(mesh_wire_request, expires);
    SIZE(mesh_wire_stride_run), FIELD(mesh_wire_stride_run, offset),
        FIELD(mesh_wire_stride_run, stride);
    FIELD(mesh_wire_stride_run, length), FIELD(mesh_wire_stride_run, count);
    SIZE(mesh_wire_reply), FIELD(mesh_wire_reply, piece);
    SIZE(mesh_am_header), FIELD(mesh_am_header, number), FIELD(mesh_am_header, size);
    FIELD(mesh_am_header, expires), SIZE(mesh_heartbeat), FIELD(mesh_heartbeat, echo);
    SIZE(mesh_credit), FIELD(mesh_credit, bytes);
    SIZE(mesh_lease_question), FIELD(mesh_lease_question, step), FIELD(mesh_lease_question, id);
    SIZE(mesh_lease_answer), FIELD(mesh_lease_answer, is_live);
    SIZE(mesh_shm_guard), FIELD(mesh_shm_guard, nonce), FIELD(mesh_shm_guard, slots),
        FIELD(mesh_shm_guard, duplex);
    FIELD(mesh_shm_guard, control), FIELD(mesh_control_ring, read),
        FIELD(mesh_control_ring, reader_is_awake), FIELD(mesh_control_ring, bytes);
    SIZE(mesh_loss_report), SIZE(mesh_remap_answer), NUMBER(MESH_FRAME_REMAP_ANSWER);
    SIZE(mesh_remap_question), SIZE(mesh_remap_range), FIELD(mesh_remap_range, offset);
    SIZE(mesh_duplex), FIELD(mesh_duplex, from);
    SIZE(mesh_ring), FIELD(mesh_ring, consumed), FIELD(mesh_ring, bytes);
    SIZE(mesh_shm_gpu_packed_rkey), FIELD(mesh_shm_gpu_packed_rkey, offset),
        FIELD(mesh_shm_gpu_packed_rkey, handle);
    NUMBER(MESH_READ), NUMBER(MESH_WRITE), NUMBER(MESH_WIRE_MAX_PIECES),
        NUMBER(MESH_WIRE_MAX_BYTES);
    NUMBER(MESH_WIRE_PAD_FROM), NUMBER(MESH_WIRE_PAD_TO);
    NUMBER(MESH_WIRE_EXPIRED), NUMBER(MESH_AM_REFUSED), NUMBER(MESH_FRAME_LOSS_REPORT),
        NUMBER(MESH_LEASE_END_WRITE), NUMBER(MESH_SHM_FDS);
    NUMBER(MESH_AM_KINDS), NUMBER(MESH_AM_WINDOW), NUMBER(MESH_MAX_PAYLOAD);
}
