/* How a transport visits the pieces of a slice. */
#pragma once

#include "plan/plan.h"

struct mesh_walk {
    struct mesh_cursor cursor;
    uint32_t bytes_left;
    struct mesh_row row; /* what remains of one, in a grid */
};

static inline struct mesh_walk mesh_walk_from(struct mesh_cursor cursor, uint32_t bytes)
{
    return (struct mesh_walk){.cursor = cursor, .bytes_left = bytes};
}

/* A slice may begin in the middle of a piece, whose rest then makes a row of its own. */
static inline struct mesh_row mesh_walk_row(const struct mesh_grid *grid, uint64_t at,
                                            uint32_t enough)
{
    uint64_t skipped = at % grid->length;
    struct mesh_row row = mesh_grid_row(grid, at / grid->length, enough);
    if (skipped) {
        row.offsets[MESH_LOCAL] += (int64_t)skipped;
        row.offsets[MESH_REMOTE] += (int64_t)skipped;
        row.length -= skipped;
        row.count = 1;
    }
    return row;
}

/* False at the end. The piece is a contiguous one, even where the plan holds a grid. */
static inline bool mesh_walk_next(struct mesh_walk *walk, struct mesh_piece *piece)
{
    if (!walk->bytes_left)
        return false;
    struct mesh_cursor *cursor = &walk->cursor;
    *piece = *cursor->piece;
    if (!piece->pair->grid) {
        piece->local_offset += cursor->offset;
        piece->remote_offset += cursor->offset;
        piece->length -= cursor->offset;
    } else {
        struct mesh_row *row = &walk->row;
        if (!row->count)
            *row = mesh_walk_row(piece->pair->grid, cursor->offset, walk->bytes_left);
        piece->local_offset += (uint64_t)row->offsets[MESH_LOCAL];
        piece->remote_offset += (uint64_t)row->offsets[MESH_REMOTE];
        piece->length = row->length;
        if (--row->count) {
            row->offsets[MESH_LOCAL] += row->strides[MESH_LOCAL];
            row->offsets[MESH_REMOTE] += row->strides[MESH_REMOTE];
        }
    }
    piece->length = MESH_MIN(piece->length, walk->bytes_left);
    walk->bytes_left -= (uint32_t)piece->length;
    mesh_cursor_advance(cursor, piece->length);
    return true;
}

static inline char *mesh_piece_local(const struct mesh_piece *piece)
{
    return piece->pair->local->base + piece->local_offset;
}
