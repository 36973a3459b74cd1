#include "link/dialogue.h"

#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

#define PROMPT_ANSWER (50 * MESH_MICROSECOND)
#define CHECK_PERIOD MESH_MILLISECOND

/* Ends the dialogue, if any, and makes `next` the link of the latest message. Needs the lock. */
static void move_to(struct mesh_dialogue *dialogue, struct mesh_link *next)
{
    struct mesh_link *last = atomic_exchange(&dialogue->link, next);
    if (last)
        mesh_control_end_dialogue(&last->control);
}

/* Returns whether the link had the latest message already. */
static bool note_link(struct mesh_dialogue *dialogue, struct mesh_link *link)
{
    if (atomic_load(&dialogue->link) == link)
        return true;
    pthread_mutex_lock(&dialogue->lock);
    if (!atomic_load(&link->failed))
        move_to(dialogue, link);
    pthread_mutex_unlock(&dialogue->lock);
    return false;
}

void mesh_dialogue_note_arrival(struct mesh_link *link)
{
    struct mesh_dialogue *dialogue = &link->peer->context->dialogue;
    note_link(dialogue, link);
    atomic_store_explicit(&dialogue->arrived_at, mesh_now(), memory_order_relaxed);
}

void mesh_dialogue_note_sending(struct mesh_link *link)
{
    struct mesh_context *context = link->peer->context;
    struct mesh_dialogue *dialogue = &context->dialogue;
    uint64_t arrived_at = atomic_exchange(&dialogue->arrived_at, 0);
    if (!note_link(dialogue, link) || !arrived_at)
        return;
    if (mesh_now() - arrived_at > PROMPT_ANSWER) {
        mesh_control_end_dialogue(&link->control);
        return;
    }
    atomic_store_explicit(&dialogue->has_answered, true, memory_order_relaxed);
    if (atomic_load_explicit(&link->control.answers, memory_order_relaxed) <
            MESH_DIALOGUE_ANSWERS &&
        atomic_fetch_add(&link->control.answers, 1) + 1 >= MESH_DIALOGUE_ANSWERS &&
        !atomic_exchange(&dialogue->is_watched, true))
        mesh_context_wake_monitor(context);
}

struct mesh_link *mesh_dialogue_link(struct mesh_dialogue *dialogue)
{
    pthread_mutex_lock(&dialogue->lock);
    struct mesh_link *link = atomic_load(&dialogue->link);
    if (link)
        mesh_link_ref(link);
    pthread_mutex_unlock(&dialogue->lock);
    return link;
}

static void end(struct mesh_dialogue *dialogue)
{
    pthread_mutex_lock(&dialogue->lock);
    move_to(dialogue, atomic_load(&dialogue->link));
    pthread_mutex_unlock(&dialogue->lock);
}

void mesh_dialogue_end(struct mesh_dialogue *dialogue)
{
    if (atomic_load(&dialogue->is_watched))
        end(dialogue);
}

void mesh_dialogue_forget(struct mesh_link *link)
{
    struct mesh_dialogue *dialogue = &link->peer->context->dialogue;
    pthread_mutex_lock(&dialogue->lock);
    if (atomic_load(&dialogue->link) == link)
        move_to(dialogue, NULL);
    pthread_mutex_unlock(&dialogue->lock);
}

uint64_t mesh_dialogue_check(struct mesh_dialogue *dialogue, uint64_t now)
{
    if (!atomic_load(&dialogue->is_watched))
        return MESH_NEVER;
    if (now < dialogue->checks_at)
        return dialogue->checks_at;
    if (atomic_exchange(&dialogue->has_answered, false))
        return dialogue->checks_at = now + CHECK_PERIOD;
    /* In this order, a dialogue that begins meanwhile is either ended or wakes the monitor. */
    atomic_store(&dialogue->is_watched, false);
    end(dialogue);
    return MESH_NEVER;
}
