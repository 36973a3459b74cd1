/* Prints the layouts and numbers that two agents must agree on. */
#include <stdio.h>

#include "core/control.h"
#include "core/heartbeat.h"
#include "core/letter.h"
#include "stream/wire.h"
#include "transports/local/local.h"

#define SIZE(name) printf("struct %s: %zu bytes\n", #name, sizeof(struct name))
#define FIELD(name, field) printf("%s.%s at %zu\n", #name, #field, offsetof(struct name, field))
#define NUMBER(name) printf("%s = %d\n", #name, name)

int main(void)
{
    SIZE(mr_wire_request), FIELD(mr_wire_request, rows), FIELD(mr_wire_request, expires);
    SIZE(mr_wire_row), FIELD(mr_wire_row, offset), FIELD(mr_wire_row, stride);
    FIELD(mr_wire_row, length), FIELD(mr_wire_row, count);
    SIZE(mr_wire_reply), FIELD(mr_wire_reply, piece);
    SIZE(mr_envelope), FIELD(mr_envelope, number), FIELD(mr_envelope, size);
    FIELD(mr_envelope, expires), SIZE(mr_heartbeat), FIELD(mr_heartbeat, echo);
    SIZE(mr_credit), FIELD(mr_credit, bytes);
    SIZE(mr_gate), FIELD(mr_gate, nonce), FIELD(mr_gate, slots), FIELD(mr_gate, duplex);
    SIZE(mr_duplex), FIELD(mr_duplex, from);
    SIZE(mr_ring), FIELD(mr_ring, consumed), FIELD(mr_ring, bytes);
    SIZE(mr_device_grant), FIELD(mr_device_grant, offset), FIELD(mr_device_grant, handle);
    NUMBER(MR_READ), NUMBER(MR_WRITE), NUMBER(MR_WIRE_MAX_PIECES), NUMBER(MR_WIRE_MAX_BYTES);
    NUMBER(MR_WIRE_PAD_FROM), NUMBER(MR_WIRE_PAD_TO);
    NUMBER(MR_WIRE_EXPIRED), NUMBER(MR_LETTER_REFUSED), NUMBER(MR_FRAME_CREDIT),
        NUMBER(MR_LOCAL_FDS);
    NUMBER(MR_LETTER_KINDS), NUMBER(MR_LETTER_WINDOW), NUMBER(MR_MAX_PAYLOAD);
}
