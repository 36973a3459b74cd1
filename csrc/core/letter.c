#include "core/letter.h"

#include <stdlib.h>

#include "base/copy.h"
#include "core/peer.h"

_Static_assert(offsetof(struct mr_letter, payload) ==
                   offsetof(struct mr_letter, envelope) + sizeof(struct mr_envelope),
               "the envelope and the payload are sent as one");

struct mr_letter *mr_letter_new(struct mr_envelope envelope, const void *payload, uint32_t length)
{
    struct mr_letter *letter = malloc(sizeof *letter + length);
    if (!letter)
        return NULL;
    *letter = (struct mr_letter){.length = length, .envelope = envelope};
    mr_list_init(&letter->node);
    if (length)
        mr_copy(letter->payload, payload, length);
    return letter;
}

void mr_letter_free(struct mr_letter *letter)
{
    if (letter && letter->sender)
        mr_peer_unref(letter->sender);
    if (letter)
        free(letter->fetched);
    free(letter);
}
