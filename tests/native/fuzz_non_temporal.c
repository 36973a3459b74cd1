/* Non-temporal stores must write the same bytes as memcpy, however the range is cut. The ring uses
 * them on some processors only, but this runs on all. */
#include "base/cpu_quirks.h"
#include "harness.h"

enum { ROOM = 16 * MESH_KIB, FLUSH = 0 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static _Alignas(MESH_NON_TEMPORAL_LINE) char got[ROOM], expected[ROOM];
    memset(got, 0, ROOM);
    memset(expected, 0, ROOM);
    struct mesh_non_temporal writer = {0};
    for (size_t step = 0, at = 0; step < size && at + data[step] <= ROOM; at += data[step++]) {
        size_t length = data[step];
        if (length == FLUSH) {
            mesh_non_temporal_flush(&writer);
            continue;
        }
        char *piece = malloc(length); /* so that AddressSanitizer guards both ends */
        for (size_t i = 0; i < length; i++)
            expected[at + i] = piece[i] = (char)(1 + (at + i) % 251);
        mesh_non_temporal_write(&writer, got + at, piece, length);
        free(piece);
    }
    mesh_non_temporal_flush(&writer);
    CHECK(!memcmp(got, expected, ROOM));
    return 0;
}
