#include "engine/keeper.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fork.h"

/* Two ticks and the process's start must fit in the second that follows a dropped watch. */
#define TICK (100 * MESH_MILLISECOND)
#define RESTART_DELAY MESH_SECOND
/* A program that has held the GIL for long often does so again at once. */
#define LINGER MESH_SECOND

struct mesh_keeper {
    char *python, *script, *input, **environment;
    int poller, doorbell, probe;
    pthread_t thread;
    atomic_bool is_stopping, is_probing;
    atomic_int failure;
    _Atomic uint64_t due_at;
    /* `watch` is the number of the open watch, or 0. A late hang-up of an older one is ignored. */
    _Atomic uint64_t watch, last_watch;

    /* Only the keeper thread uses these. */
    pid_t process; /* 0 if there is none */
    int socket;
    uint64_t may_start_at;
};

/* A session of its own keeps the terminal's signals, such as Ctrl-C, from the process. */
static int spawn(struct mesh_keeper *keeper, int socket)
{
    char *arguments[] = {keeper->python, "-I", "-S", keeper->script, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&actions);
    pid_t process;
    int code = posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    if (!code && !(code = posix_spawn(&process, keeper->python, &actions, &attributes, arguments,
                                      keeper->environment)))
        keeper->process = process;
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return code;
}

static int send_text(struct mesh_keeper *keeper, const char *text)
{
    size_t length = strlen(text);
    ssize_t sent = send(keeper->socket, text, length, MSG_DONTWAIT | MSG_NOSIGNAL);
    return sent < 0 ? errno : (size_t)sent < length ? EMSGSIZE : 0;
}

static int start_process(struct mesh_keeper *keeper)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
        return errno;
    keeper->socket = mesh_fd_own(pair[0]);
    int code = spawn(keeper, mesh_fd_own(pair[1]));
    mesh_fd_close(&pair[1]);
    return code ? code : send_text(keeper, keeper->input);
}

static void end_process(struct mesh_keeper *keeper)
{
    /* The program may have reaped the process, and its id may be another's by now. __WNOTHREAD
     * finds only this thread's own child. */
    if (keeper->process && !waitpid(keeper->process, NULL, WNOHANG | __WNOTHREAD)) {
        kill(keeper->process, SIGKILL);
        waitpid(keeper->process, NULL, __WNOTHREAD);
    }
    keeper->process = 0;
    mesh_fd_close(&keeper->socket);
}

static void tick(struct mesh_keeper *keeper, uint64_t now)
{
    int code = 0;
    if (keeper->process)
        code = send_text(keeper, ".");
    else if (!atomic_exchange(&keeper->is_probing, true))
        mesh_doorbell_ring(keeper->probe);
    else if (now >= keeper->may_start_at)
        code = start_process(keeper);
    if (code) {
        atomic_store(&keeper->failure, code);
        keeper->may_start_at = now + RESTART_DELAY;
        end_process(keeper);
    }
}

static void sleep_until(struct mesh_keeper *keeper, uint64_t deadline)
{
    struct epoll_event event;
    if (epoll_wait(keeper->poller, &event, 1, mesh_poller_timeout(mesh_now(), deadline)) < 1)
        return;
    uint64_t hung_up = event.data.u64;
    if (hung_up)
        atomic_compare_exchange_strong(&keeper->watch, &hung_up, 0);
}

static void *thread_main(void *argument)
{
    struct mesh_keeper *keeper = argument;
    uint64_t next_tick = 0, needed_until = 0;
    while (!atomic_load(&keeper->is_stopping)) {
        uint64_t now = mesh_now(), due_at = atomic_load(&keeper->due_at);
        bool is_at_risk = now >= due_at || !atomic_load(&keeper->watch);
        if (is_at_risk)
            needed_until = now + LINGER;
        else if (now >= needed_until)
            end_process(keeper);
        bool is_ticking = is_at_risk || keeper->process;
        if (is_ticking && now >= next_tick) {
            tick(keeper, now);
            next_tick = now + TICK;
        }
        sleep_until(keeper, is_ticking ? next_tick : due_at);
    }
    end_process(keeper);
    return NULL;
}

static char *copy_text(const char *text)
{
    return mesh_alloc_copy(text, strlen(text) + 1);
}

/* The thread cannot read `environ` itself, since the program may be changing it. */
static char **copy_environment(void)
{
    size_t count = 0;
    while (environ && environ[count])
        count++;
    char **copy = mesh_alloc_zeroed((count + 1) * sizeof *copy);
    while (count--)
        copy[count] = copy_text(environ[count]);
    return copy;
}

static void destroy(struct mesh_keeper *keeper)
{
    mesh_fd_close(&keeper->probe);
    mesh_fd_close(&keeper->doorbell);
    mesh_fd_close(&keeper->poller);
    for (char **entry = keeper->environment; *entry; entry++)
        free(*entry);
    free(keeper->environment);
    free(keeper->python);
    free(keeper->script);
    free(keeper->input);
    free(keeper);
}

struct mesh_keeper *mesh_keeper_start(const char *python, const char *script, const char *input,
                                      uint64_t due_at, struct mesh_error *error)
{
    struct mesh_keeper *keeper = mesh_alloc_zeroed(sizeof *keeper);
    keeper->python = copy_text(python);
    keeper->script = copy_text(script);
    keeper->input = copy_text(input);
    keeper->environment = copy_environment();
    keeper->poller = keeper->doorbell = keeper->socket = -1;
    keeper->due_at = due_at;
    keeper->watch = keeper->last_watch = 1; /* No watch can have dropped before the first. */
    if ((keeper->probe = mesh_doorbell_open(error)) >= 0 &&
        mesh_poller_open(&keeper->poller, &keeper->doorbell, error) &&
        mesh_thread_start(&keeper->thread, "mesh-keeper", thread_main, keeper, error))
        return keeper;
    destroy(keeper);
    return NULL;
}

void mesh_keeper_stop(struct mesh_keeper *keeper)
{
    atomic_store(&keeper->is_stopping, true);
    mesh_doorbell_ring(keeper->doorbell);
}

void mesh_keeper_free(struct mesh_keeper *keeper)
{
    mesh_keeper_stop(keeper);
    pthread_join(keeper->thread, NULL);
    destroy(keeper);
}

void mesh_keeper_expect_heartbeat(struct mesh_keeper *keeper, uint64_t due_at)
{
    if (due_at < atomic_exchange(&keeper->due_at, due_at))
        mesh_doorbell_ring(keeper->doorbell);
}

void mesh_keeper_set_watch(struct mesh_keeper *keeper, int socket)
{
    uint64_t watch = socket < 0 ? 0 : atomic_fetch_add(&keeper->last_watch, 1) + 1;
    atomic_store(&keeper->watch, watch);
    /* A watch whose hang-up would go unseen counts as none. */
    struct epoll_event event = {EPOLLRDHUP | EPOLLONESHOT, {.u64 = watch}};
    if (!watch || epoll_ctl(keeper->poller, EPOLL_CTL_ADD, socket, &event)) {
        atomic_store(&keeper->watch, 0);
        mesh_doorbell_ring(keeper->doorbell);
    }
}

int mesh_keeper_probe(const struct mesh_keeper *keeper)
{
    return keeper->probe;
}

int mesh_keeper_answer(struct mesh_keeper *keeper)
{
    mesh_doorbell_clear(keeper->probe);
    atomic_store(&keeper->is_probing, false);
    return atomic_exchange(&keeper->failure, 0);
}
