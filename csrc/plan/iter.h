/* The iterator by which a transport visits the contiguous pieces of a slice. */
#pragma once

#include "plan/plan.h"

struct mesh_iter {
    struct mesh_cursor cursor;
    uint32_t bytes_left;
    /* The rest of the current stride run, if the cursor is in a strided descriptor. */
    struct mesh_stride_run stride_run;
};

static inline struct mesh_iter mesh_iter_from(struct mesh_cursor cursor, uint32_t bytes)
{
    return (struct mesh_iter){.cursor = cursor, .bytes_left = bytes};
}

/* Returns the stride run that starts `at` bytes into the descriptor. A slice may begin in the
 * middle of a piece, and the rest of that piece is then a stride run of its own. */
static inline struct mesh_stride_run mesh_iter_run_at(const struct mesh_strided *strided,
                                                      uint64_t at, uint32_t enough)
{
    uint64_t skipped = at % strided->length;
    struct mesh_stride_run stride_run = mesh_strided_run_at(strided, at / strided->length, enough);
    if (skipped) {
        stride_run.offsets[MESH_LOCAL] += (int64_t)skipped;
        stride_run.offsets[MESH_REMOTE] += (int64_t)skipped;
        stride_run.length -= skipped;
        stride_run.count = 1;
    }
    return stride_run;
}

/* Returns false at the end. Each piece is contiguous, even if it comes from a strided
 * descriptor. */
static inline bool mesh_iter_next(struct mesh_iter *iter, struct mesh_piece *piece)
{
    if (!iter->bytes_left)
        return false;
    struct mesh_cursor *cursor = &iter->cursor;
    *piece = *cursor->piece;
    if (!piece->pair->strided) {
        piece->local_offset += cursor->offset;
        piece->remote_offset += cursor->offset;
        piece->length -= cursor->offset;
    } else {
        struct mesh_stride_run *stride_run = &iter->stride_run;
        if (!stride_run->count)
            *stride_run = mesh_iter_run_at(piece->pair->strided, cursor->offset, iter->bytes_left);
        piece->local_offset += (uint64_t)stride_run->offsets[MESH_LOCAL];
        piece->remote_offset += (uint64_t)stride_run->offsets[MESH_REMOTE];
        piece->length = stride_run->length;
        if (--stride_run->count) {
            stride_run->offsets[MESH_LOCAL] += stride_run->strides[MESH_LOCAL];
            stride_run->offsets[MESH_REMOTE] += stride_run->strides[MESH_REMOTE];
        }
    }
    piece->length = MESH_MIN(piece->length, iter->bytes_left);
    iter->bytes_left -= (uint32_t)piece->length;
    mesh_cursor_advance(cursor, piece->length);
    return true;
}

static inline char *mesh_piece_local(const struct mesh_piece *piece)
{
    return piece->pair->local->base + piece->local_offset;
}
