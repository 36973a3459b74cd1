/* Prints the layouts and numbers that two agents must agree on. */
#include <stdio.h>

#include "bytestream/wire.h"
#include "link/am.h"
#include "link/control.h"
#include "link/heartbeat.h"
#include "transports/shm/shm.h"

#define SIZE(name) printf("struct %s: %zu bytes\n", #name, sizeof(struct name))
#define FIELD(name, field) printf("%s.%s at %zu\n", #name, #field, offsetof(struct name, field))
#define NUMBER(name) printf("%s = %d\n", #name, name)

int main(void)
{
    SIZE(mesh_wire_request), FIELD(mesh_wire_request, rows), FIELD(mesh_wire_request, expires);
    SIZE(mesh_wire_row), FIELD(mesh_wire_row, offset), FIELD(mesh_wire_row, stride);
    FIELD(mesh_wire_row, length), FIELD(mesh_wire_row, count);
    SIZE(mesh_wire_reply), FIELD(mesh_wire_reply, piece);
    SIZE(mesh_am_header), FIELD(mesh_am_header, number), FIELD(mesh_am_header, size);
    FIELD(mesh_am_header, expires), SIZE(mesh_heartbeat), FIELD(mesh_heartbeat, echo);
    SIZE(mesh_credit), FIELD(mesh_credit, bytes);
    SIZE(mesh_gate), FIELD(mesh_gate, nonce), FIELD(mesh_gate, slots), FIELD(mesh_gate, duplex);
    SIZE(mesh_duplex), FIELD(mesh_duplex, from);
    SIZE(mesh_ring), FIELD(mesh_ring, consumed), FIELD(mesh_ring, bytes);
    SIZE(mesh_device_grant), FIELD(mesh_device_grant, offset), FIELD(mesh_device_grant, handle);
    NUMBER(MESH_READ), NUMBER(MESH_WRITE), NUMBER(MESH_WIRE_MAX_PIECES),
        NUMBER(MESH_WIRE_MAX_BYTES);
    NUMBER(MESH_WIRE_PAD_FROM), NUMBER(MESH_WIRE_PAD_TO);
    NUMBER(MESH_WIRE_EXPIRED), NUMBER(MESH_AM_REFUSED), NUMBER(MESH_FRAME_CREDIT),
        NUMBER(MESH_SHM_FDS);
    NUMBER(MESH_AM_KINDS), NUMBER(MESH_AM_WINDOW), NUMBER(MESH_MAX_PAYLOAD);
}
