/* An intrusive, circular, doubly linked list. A node that is in no list points at itself. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

struct mesh_list {
    struct mesh_list *prev, *next;
};

#define MESH_OWNER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* The body may remove the current item, and no other. */
#define MESH_LIST_EACH(type, item, head, member)                                                   \
    for (struct mesh_list *at_ = (head)->next, *next_ = at_->next; at_ != (head);                  \
         at_ = next_, next_ = at_->next)                                                           \
        for (type *item = MESH_OWNER(at_, type, member); item; item = NULL)

static inline void mesh_list_init(struct mesh_list *node)
{
    node->prev = node->next = node;
}

static inline bool mesh_list_is_empty(const struct mesh_list *head)
{
    return head->next == head;
}

static inline bool mesh_list_is_linked(const struct mesh_list *node)
{
    return node->next != node;
}

static inline void mesh_list_append(struct mesh_list *head, struct mesh_list *node)
{
    node->prev = head->prev;
    node->next = head;
    head->prev->next = node;
    head->prev = node;
}

static inline void mesh_list_remove(struct mesh_list *node)
{
    node->prev->next = node->next;
    node->next->prev = node->prev;
    mesh_list_init(node);
}

/* Empties a list whose items come from malloc, and have their node as their first member. */
static inline void mesh_list_free_all(struct mesh_list *head)
{
    for (struct mesh_list *node = head->next, *next; node != head; node = next) {
        next = node->next;
        free(node);
    }
    mesh_list_init(head);
}
