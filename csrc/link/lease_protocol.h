/* The control frames by which a transfer is held to a lease, on every transport.
 *
 * A lease that has ended never comes back. So one that is live after a transfer's last byte was
 * live throughout, and a read needs only one question, CHECK, at its end.
 *
 * A write asks BEGIN_WRITE before its first byte, and END_WRITE once no more of its bytes can land.
 * In between, the owner knows that the memory is in use. If the lease ends meanwhile, the owner
 * recalls the write with a second answer to BEGIN_WRITE. */
#pragma once

#include <stdint.h>

/* Both words are random. */
struct mesh_lease_id {
    uint64_t key, secret;
};

enum mesh_lease_step { MESH_LEASE_CHECK, MESH_LEASE_BEGIN_WRITE, MESH_LEASE_END_WRITE };

struct mesh_lease_question {
    uint64_t serial; /* The initiator chooses it, and uses it for one transfer only. */
    uint64_t step;
    struct mesh_lease_id id;
};

struct mesh_lease_answer {
    uint64_t serial, is_live;
};
