/* Feeds arbitrary bytes to the control socket's framing, and compares with a plain reading. */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    size_t portion = 1 + (size_t)*data * *data, sent = 1, parsed = 1;
    int sockets[2], code = EAGAIN;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    struct mesh_control control = {0};
    mesh_control_init(&control, sockets[0]);

    while (sent < size && code == EAGAIN) {
        ssize_t length = write(sockets[1], data + sent, MESH_MIN(portion, size - sent));
        CHECK(length > 0);
        sent += (size_t)length;
        struct mesh_frame frame;
        while (!(code = mesh_control_receive(&control, &frame))) {
            uint32_t header[2] = {frame.type, frame.length};
            CHECK(parsed + sizeof header + frame.length <= sent);
            CHECK(!memcmp(header, data + parsed, sizeof header));
            CHECK(!memcmp(frame.body, data + parsed + sizeof header, frame.length));
            parsed += sizeof header + frame.length;
        }
    }
    CHECK(code == EAGAIN || code == EMSGSIZE);
    mesh_control_close(&control);
    close(sockets[1]);
    return 0;
}
