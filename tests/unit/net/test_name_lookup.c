/* Dialling by name while the name service stalls. This program's getaddrinfo takes the place of the
 * C library's, and asks no real name service. */
#include <dlfcn.h>
#include <netdb.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/support/net_rig.h"

#define NAME "peer.test"

static const pskv_net_config config = {.secret = RIG_SECRET};

static atomic_bool stalls;
static atomic_int asked, answered;
static const char *_Atomic answer; /* NULL if the name is unknown */

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found)
{
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    if (strcmp(name, NAME) != 0 || (hints->ai_flags & AI_NUMERICHOST))
        return real(name, service, hints, found);
    asked++;
    /* It gives up in the end, so that a net that waits for it fails rather than hangs. */
    for (int i = 0; stalls && i < 10000; i++)
        usleep(1000);
    const char *address = answer;
    answered++;
    return address ? real(address, service, hints, found) : EAI_NONAME;
}

static void set_name_service(bool stalled, const char *address)
{
    answer = address;
    stalls = stalled;
}

static void finish(void)
{
    rig_finish();
    stalls = false;
    RIG_UNTIL(answered == asked);
    asked = answered = 0;
}

static void other_peers_go_on_while_a_name_is_looked_up(void)
{
    set_name_service(true, "127.0.0.1");
    rig_side *server = rig_listen(config), *backup = rig_listen(config);
    uint64_t peer = pskv_net_dial(server->net, NAME, backup->port);
    RIG_UNTIL(asked == 1);
    rig_side *worker = rig_join(config, server, server->port);
    rig_send(worker, 1, MIB);
    rig_expect(server, 1, MIB);
    CU_ASSERT_EQUAL(answered, 0);
    /* Dialling the name again starts no second look-up. */
    pskv_net_redial(server->net, peer, NAME, backup->port);
    RIG_UNTIL(answered || strstr(rig_info(server, peer).trouble, "name service"));
    CU_ASSERT(asked == 1 && answered == 0);
    stalls = false;
    RIG_UNTIL(backup->ups == 1 && server->ups == 2);
    finish();
}

static void known_addresses_are_dialled_meanwhile(void)
{
    set_name_service(false, "127.0.0.1");
    rig_side *listener = rig_listen(config), *dialer = rig_new(config);
    rig_proxy *proxy = rig_proxy_new(0);
    pskv_net_dial(dialer->net, NAME, proxy->port);
    RIG_UNTIL(proxy->accepted > 0);
    set_name_service(true, NULL);
    RIG_UNTIL(asked == 2);
    proxy->target = listener->port;
    RIG_UNTIL(dialer->ups == 1);
    CU_ASSERT_EQUAL(answered, 1);
    finish();
}

static void a_name_that_appears_later_is_found(void)
{
    set_name_service(false, NULL);
    rig_side *listener = rig_listen(config), *dialer = rig_new(config);
    pskv_net_dial(dialer->net, NAME, listener->port);
    RIG_UNTIL(strstr(rig_info(dialer, 1).trouble, "cannot resolve the host name \"" NAME "\""));
    answer = "127.0.0.1";
    RIG_UNTIL(dialer->ups == 1);
    finish();
}

static void neither_a_redial_nor_a_fork_nor_destroy_waits_for_it(void)
{
    set_name_service(true, "127.0.0.1");
    rig_side *listener = rig_listen(config), *dialer = rig_new(config);
    pskv_net_dial(dialer->net, NAME, listener->port);
    pskv_net_dial(dialer->net, NAME, listener->port);
    RIG_UNTIL(asked == 2);
    pskv_net_redial(dialer->net, 1, "127.0.0.1", listener->port);
    RIG_UNTIL(dialer->ups == 1);
    pid_t pid = fork();
    if (pid == 0) {
        execl("/bin/true", "true", NULL);
        _exit(1);
    }
    CU_ASSERT(waitpid(pid, NULL, 0) == pid);
    rig_destroy(dialer, 1000);
    CU_ASSERT_EQUAL(answered, 0);
    /* This last case leaves both look-ups stuck, and the program must exit all the same. */
    rig_finish();
}

UNIT_CASES(UNIT_CASE(other_peers_go_on_while_a_name_is_looked_up),
           UNIT_CASE(known_addresses_are_dialled_meanwhile),
           UNIT_CASE(a_name_that_appears_later_is_found),
           UNIT_CASE(neither_a_redial_nor_a_fork_nor_destroy_waits_for_it))
