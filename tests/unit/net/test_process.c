/* Peers that are processes of their own: killed, frozen, forking, or on another host. Each is
 * forked while this process has no other thread. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "tests/unit/support/net_rig.h"

#define MESSAGES 200

static const pskv_net_config config = {.secret = RIG_SECRET, .shared_bytes = MIB};

typedef struct child {
    pid_t pid;
    int input, output; /* of whichever process holds this */
} child;

static void tell(const child *other, int value)
{
    PSKV_ASSERT(write(other->output, &value, sizeof value) == sizeof value);
}

/* -1 if the other process has gone. */
static int hear(const child *other)
{
    int value;
    return read(other->input, &value, sizeof value) == sizeof value ? value : -1;
}

static child spawn(void (*run)(const child *parent, bool listens), bool listens)
{
    int down[2], up[2];
    PSKV_ASSERT(pipe(down) == 0 && pipe(up) == 0 && fflush(stdout) == 0);
    pid_t pid = fork();
    PSKV_ASSERT(pid >= 0);
    close(pid ? down[0] : down[1]);
    close(pid ? up[1] : up[0]);
    if (pid)
        return (child){pid, up[0], down[1]};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run(&(child){0, down[0], up[1]}, listens);
    _exit(0);
}

static void reap(const child *other)
{
    kill(other->pid, SIGKILL);
    waitpid(other->pid, NULL, 0);
    close(other->input);
    close(other->output);
}

/* Both processes call this, and one of them listens. */
static rig_side *meet(const child *other, bool listens, pskv_net_config own)
{
    rig_side *side = listens ? rig_listen(own) : rig_dial(own, (uint16_t)hear(other));
    if (listens)
        tell(other, side->port);
    RIG_UNTIL(side->ups == 1);
    return side;
}

static void send_fork_and_linger(const child *parent, bool listens)
{
    rig_side *side = meet(parent, listens, config);
    rig_expect(side, 0, 10);
    pid_t pid = fork();
    if (pid == 0) {
        pskv_net_destroy(side->net, 1000);
        /* It lives until the test closes the pipe. */
        tell(parent, getpid());
        _exit(hear(parent) == -1 ? 0 : 1);
    }
    for (uint64_t id = 0; id < MESSAGES; id++)
        rig_send(side, id, id % 10 ? 10 : 5000);
    for (;;)
        rig_pump();
}

static void a_killed_peer_is_down_although_its_forked_child_lives(void)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (int listens = 0; listens < 2; listens++) {
        child other = spawn(send_fork_and_linger, !listens);
        rig_side *side = meet(&other, listens, config);
        rig_send(side, 0, 10);
        pid_t grandchild = hear(&other);
        RIG_UNTIL(side->received == MESSAGES);
        CU_ASSERT_EQUAL(side->downs, 0);
        kill(other.pid, SIGKILL);
        RIG_UNTIL(side->downs == 1);
        if (!listens)
            RIG_UNTIL(strstr(rig_info(side, 1).trouble, "connection refused"));
        for (uint64_t id = 0; id < MESSAGES; id++)
            rig_expect(side, id, id % 10 ? 10 : 5000);
        CU_ASSERT(grandchild > 0 && kill(grandchild, 0) == 0);
        reap(&other);
        int status = -1;
        CU_ASSERT(waitpid(grandchild, &status, 0) == grandchild && status == 0);
        rig_finish();
    }
}

static void send_and_die(const child *parent, bool listens)
{
    rig_side *side = meet(parent, listens, config);
    hear(parent);
    for (uint64_t id = 0; id < MESSAGES; id++)
        rig_send(side, id, id % 10 ? 10 : 5000);
    rig_destroy(side, 10000);
    raise(SIGKILL);
}

/* More is waiting than ZeroMQ's queue holds, when the connection ends. */
static void down_comes_after_every_message(void)
{
    for (int listens = 0; listens < 2; listens++) {
        child other = spawn(send_and_die, !listens);
        rig_side *side = meet(&other, listens, config);
        tell(&other, 1);
        CU_ASSERT_EQUAL(hear(&other), -1);
        RIG_UNTIL(side->downs == 1);
        CU_ASSERT_EQUAL(side->received_at_down, MESSAGES);
        for (uint64_t id = 0; id < MESSAGES; id++)
            rig_expect(side, id, id % 10 ? 10 : 5000);
        reap(&other);
        rig_finish();
    }
}

static void send_much_and_leave(const child *parent, bool listens)
{
    rig_side *side = meet(parent, listens, (pskv_net_config){.secret = RIG_SECRET});
    for (uint64_t id = 0; id < MESSAGES; id++)
        rig_send(side, id, id % 2 ? 10 : 300 * KIB);
    tell(parent, 1);
    rig_destroy(side, 15000);
}

static void lingering_delivers_the_last_byte_to_a_slow_reader(void)
{
    for (int listens = 0; listens < 2; listens++) {
        child other = spawn(send_much_and_leave, !listens);
        rig_side *side = meet(&other, listens, config);
        hear(&other);
        usleep(50000);
        for (uint64_t id = 0; id < MESSAGES; id++)
            rig_expect(side, id, id % 2 ? 10 : 300 * KIB);
        RIG_UNTIL(side->downs == 1);
        reap(&other);
        rig_finish();
    }
}

static void meet_and_idle(const child *parent, bool listens)
{
    meet(parent, listens, config);
    tell(parent, 1);
    hear(parent);
}

static size_t count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    PSKV_ASSERT(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* With a dead peer, a wait for the whole of an hour's linger would hang the test. */
static void destroy_releases_everything_with_a_frozen_or_dead_peer(void)
{
    size_t descriptors = count_descriptors();
    for (int variant = 0; variant < 4; variant++) {
        bool listens = variant % 2, dies = variant / 2;
        child other = spawn(meet_and_idle, !listens);
        /* Only a payload that is not encrypted is lent to ZeroMQ. */
        pskv_net_config unencrypted = {.secret = RIG_SECRET, .security = PSKV_SECURITY_AUTH};
        rig_side *side = meet(&other, listens, unencrypted);
        hear(&other);
        kill(other.pid, SIGSTOP);
        CU_ASSERT(waitpid(other.pid, NULL, WUNTRACED) == other.pid);
        pskv_buffer *lent = pskv_buffer_new(MIB);
        memset(lent->data, 1, MIB);
        for (int i = 0; i < 200; i++) {
            pskv_message *message = pskv_message_new(0, (pskv_slice){0}, 1);
            pskv_message_add(message, pskv_slice_of(pskv_buffer_ref(lent)));
            pskv_net_send(side->net, side->peer, message);
        }
        rig_run_ms(20);
        CU_ASSERT(pskv_buffer_is_shared(lent) && side->downs == 0);
        if (dies)
            kill(other.pid, SIGKILL);
        rig_destroy(side, dies ? 3600000 : 50);
        CU_ASSERT_FALSE(pskv_buffer_is_shared(lent));
        pskv_buffer_unref(lent);
        reap(&other);
        rig_finish();
        CU_ASSERT_EQUAL(count_descriptors(), descriptors);
    }
}

/* Only this thread leaves the network namespace, and ZeroMQ's stay: the peer's address is still
 * 127.0.0.1, but its Unix sockets are out of reach, exactly as through a tunnel. */
static void echo_from_behind_a_tunnel(const child *parent, bool listens)
{
    rig_side *side = meet(parent, listens, config);
    rig_expect(side, 0, 10);
    bool moved = unshare(CLONE_NEWNET) == 0;
    tell(parent, moved);
    RIG_UNTIL(side->ups == 2);
    pskv_net_send(side->net, side->peer, rig_take(side));
    hear(parent);
}

static void a_peer_behind_a_tunnel_is_not_taken_for_local(void)
{
    for (int listens = 0; listens < 2; listens++) {
        child other = spawn(echo_from_behind_a_tunnel, !listens);
        rig_side *side = meet(&other, listens, config);
        pskv_net_peer_info info = rig_info(side, side->peer);
        CU_ASSERT(info.same_host && info.shared_memory);
        rig_send(side, 0, 10);
        if (hear(&other) == 1) {
            pskv_net_reset(side->net, side->peer);
            RIG_UNTIL(side->ups == 2);
            info = rig_info(side, side->peer);
            CU_ASSERT_STRING_EQUAL(info.address, "127.0.0.1");
            CU_ASSERT(!info.same_host && !info.shared_memory);
            rig_send(side, 1, MIB);
            rig_expect(side, 1, MIB);
        } else {
            printf("skipped: no privilege to make a network namespace ");
        }
        reap(&other);
        rig_finish();
    }
}

/* ZeroMQ has closed the connection, but the net has not heard of it when its number is reused. */
static void a_forked_child_keeps_descriptors_that_are_not_ours(void)
{
    rig_side *listener = rig_listen(config), *dialer = rig_join(config, listener, listener->port);
    rig_destroy(dialer, 0);
    usleep(50000);
    int own[32];
    for (size_t i = 0; i < PSKV_COUNT(own); i++)
        own[i] = rig_tcp_listen(-1, &(uint16_t){0});
    fflush(stdout);
    pid_t pid = fork();
    if (pid == 0) {
        bool kept = true;
        for (size_t i = 0; i < PSKV_COUNT(own); i++)
            kept &= close(own[i]) == 0;
        execl(kept ? "/bin/true" : "/bin/false", "verdict", NULL);
        _exit(2);
    }
    int status = -1;
    CU_ASSERT(waitpid(pid, &status, 0) == pid && status == 0);
    for (size_t i = 0; i < PSKV_COUNT(own); i++)
        close(own[i]);
    RIG_UNTIL(listener->downs == 1);
    rig_finish();
}

UNIT_CASES(UNIT_CASE(a_killed_peer_is_down_although_its_forked_child_lives),
           UNIT_CASE(down_comes_after_every_message),
           UNIT_CASE(lingering_delivers_the_last_byte_to_a_slow_reader),
           UNIT_CASE(destroy_releases_everything_with_a_frozen_or_dead_peer),
           UNIT_CASE(a_peer_behind_a_tunnel_is_not_taken_for_local),
           UNIT_CASE(a_forked_child_keeps_descriptors_that_are_not_ours))
