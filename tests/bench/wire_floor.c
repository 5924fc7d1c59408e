/* The wire floor: what a step costs on bare TCP sockets over loopback, with nothing else to do.
 *
 * Each worker process sends its buffer to one server process and receives as many bytes into a
 * second buffer, both at once. The server receives every worker's bytes into one buffer of the
 * full size, and returns a byte only when all workers have delivered it, as a sum would require.
 * Where the reply is shorter, as with rows that are sent with their ids, the start is not returned.
 * There is no header, no arithmetic and no copy but the kernel's. Timing follows
 * `pskv-worker bench`: blocks of steps, the slowest worker's time, the median block. */
#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/config/options.h"

enum {
    MAX_WORKERS = 64,
    BLOCKS = 5,
    WARM_UP_BLOCKS = 2
};

typedef struct settings {
    int64_t bytes, unreturned_bytes, steps, workers, chunk_bytes, window_bytes, socket_bytes;
} settings;

#define FIELD(name) .offset = offsetof(settings, name)
static const pskv_option flags[] = {
    {"bytes", .type = PSKV_OPTION_BYTES, FIELD(bytes), .fallback = "64M",
     .help = "What each worker sends and receives in a step", .min = 1, .max = 1e12},
    {"unreturned-bytes", .type = PSKV_OPTION_BYTES, FIELD(unreturned_bytes), .fallback = "0",
     .help = "By how much the reply is shorter", .max = 1e12},
    {"steps", .type = PSKV_OPTION_INTEGER, FIELD(steps), .fallback = "20", .help = "Steps to time",
     .min = 1, .max = 1e9},
    {"workers", .type = PSKV_OPTION_INTEGER, FIELD(workers), .fallback = "2",
     .help = "Worker processes", .min = 1, .max = MAX_WORKERS},
    {"chunk-bytes", .type = PSKV_OPTION_BYTES, FIELD(chunk_bytes), .fallback = "512K",
     .help = "The most that one system call moves", .min = 1, .max = 1e12},
    {"window-bytes", .type = PSKV_OPTION_BYTES, FIELD(window_bytes), .fallback = "4M",
     .help = "How far a worker sends ahead of what has come back", .min = 1, .max = 1e12},
    {"socket-bytes", .type = PSKV_OPTION_BYTES, FIELD(socket_bytes), .fallback = "0",
     .help = "Socket buffers; 0 leaves them to the kernel", .max = 1e9},
    {0},
};

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "wire-floor: %s: %s\n", what, strerror(errno));
    _exit(1);
}

static uint64_t steps_in_block(const settings *s)
{
    return ((uint64_t)s->steps + BLOCKS - 1) / BLOCKS;
}

static char *new_buffer(const settings *s, uint64_t seed)
{
    size_t words = (size_t)s->bytes / 8 + 1;
    uint64_t *buffer = aligned_alloc(64, (words + 7) / 8 * 64);
    require(buffer, "allocating a buffer");
    for (size_t i = 0; i < words; i++)
        buffer[i] = pskv_random_next(&seed);
    return (char *)buffer;
}

static void tune(int fd, const settings *s)
{
    int size = (int)s->socket_bytes;
    require(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0, "TCP_NODELAY");
    require(setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4) == 0, "doing without pacing");
    require(!size || (setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size) == 0 &&
                      setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size) == 0),
            "sizing socket buffers");
}

/* Each moves at most one chunk of [*done, limit), and says whether it moved anything. */
static bool send_some(const settings *s, int fd, const char *from, size_t *done, size_t limit)
{
    size_t size = PSKV_MIN(limit - *done, (size_t)s->chunk_bytes);
    ssize_t sent = size ? send(fd, from + *done, size, MSG_DONTWAIT) : 0;
    require(sent >= 0 || errno == EAGAIN, "send");
    *done += sent > 0 ? (size_t)sent : 0;
    return sent > 0;
}

static bool receive_some(const settings *s, int fd, char *to, size_t *done, size_t limit, bool wait)
{
    size_t size = PSKV_MIN(limit - *done, (size_t)s->chunk_bytes);
    if (!size)
        return false;
    ssize_t got = recv(fd, to + *done, size, wait ? 0 : MSG_DONTWAIT);
    errno = got ? errno : ECONNRESET;
    require(got > 0 || errno == EAGAIN, "recv");
    *done += got > 0 ? (size_t)got : 0;
    return got > 0;
}

static void worker_step(const settings *s, int fd, const char *values, char *sums)
{
    size_t bytes = (size_t)s->bytes;
    for (size_t sent = 0, received = (size_t)s->unreturned_bytes; received < bytes;) {
        size_t limit = PSKV_MIN(bytes, received + (size_t)s->window_bytes);
        bool moved = send_some(s, fd, values, &sent, limit);
        moved |= receive_some(s, fd, sums, &received, bytes, sent == limit);
        if (!moved)
            require(poll(&(struct pollfd){fd, POLLIN | POLLOUT, 0}, 1, -1) > 0, "poll");
    }
}

typedef struct timing {
    double ms_per_step[BLOCKS];
    uint64_t began_us, ended_us; /* of all timed blocks */
} timing;

static void run_worker(const settings *s, const struct sockaddr_in *server, timing *times)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(fd >= 0, "socket");
    tune(fd, s);
    require(connect(fd, (const struct sockaddr *)server, sizeof *server) == 0, "connect");
    char *values = new_buffer(s, 1), *sums = new_buffer(s, 2);
    for (int block = -WARM_UP_BLOCKS; block < BLOCKS; block++) {
        uint64_t start_us = pskv_clock_us();
        for (uint64_t step = 0; step < steps_in_block(s); step++)
            worker_step(s, fd, values, sums);
        times->ended_us = pskv_clock_us();
        if (block == 0)
            times->began_us = start_us;
        if (block >= 0)
            times->ms_per_step[block] =
                (double)(times->ended_us - start_us) / PSKV_MS / (double)steps_in_block(s);
    }
    /* The server closes when all have finished, so the check takes no time from another worker. */
    require(recv(fd, &(char){0}, 1, 0) == 0, "waiting for the end");
    errno = EBADMSG;
    size_t first = (size_t)s->unreturned_bytes;
    require(memcmp(values + first, sums + first, (size_t)s->bytes - first) == 0,
            "checking what came back");
}

/* Waits until some worker can be read from or written to. */
static void await_workers(const settings *s, struct pollfd *workers, const size_t *received,
                          const size_t *sent, size_t complete)
{
    for (int i = 0; i < s->workers; i++)
        workers[i].events = (short)((received[i] < (size_t)s->bytes ? POLLIN : 0) |
                                    (sent[i] < complete ? POLLOUT : 0));
    require(poll(workers, (nfds_t)s->workers, -1) > 0, "poll");
}

static void server_step(const settings *s, struct pollfd *workers, char *store)
{
    size_t received[MAX_WORKERS] = {0}, sent[MAX_WORKERS] = {0};
    size_t bytes = (size_t)s->bytes, complete = 0;
    for (int i = 0; i < s->workers; i++)
        sent[i] = (size_t)s->unreturned_bytes;
    for (size_t least_sent = 0; least_sent < bytes;) {
        await_workers(s, workers, received, sent, complete);
        complete = least_sent = bytes;
        for (int i = 0; i < s->workers; i++) {
            errno = ECONNRESET;
            require(!(workers[i].revents & (POLLERR | POLLHUP)), "a worker's connection");
            if (workers[i].revents & POLLIN)
                receive_some(s, workers[i].fd, store, &received[i], bytes, false);
            complete = PSKV_MIN(complete, received[i]);
        }
        for (int i = 0; i < s->workers; i++) {
            send_some(s, workers[i].fd, store, &sent[i], PSKV_MAX(complete, sent[i]));
            least_sent = PSKV_MIN(least_sent, sent[i]);
        }
    }
}

static void run_server(const settings *s, int listener)
{
    struct pollfd workers[MAX_WORKERS];
    for (int i = 0; i < s->workers; i++) {
        errno = ETIMEDOUT;
        require(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 60000) > 0, "waiting for a worker");
        workers[i] = (struct pollfd){.fd = accept(listener, NULL, NULL)};
        require(workers[i].fd >= 0, "accept");
    }
    char *store = new_buffer(s, 3);
    for (uint64_t step = 0; step < (WARM_UP_BLOCKS + BLOCKS) * steps_in_block(s); step++)
        server_step(s, workers, store);
    for (int i = 0; i < s->workers; i++)
        close(workers[i].fd);
    free(store);
}

static int listen_on_loopback(const settings *s, struct sockaddr_in *address)
{
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(fd >= 0, "socket");
    tune(fd, s);
    require(bind(fd, (struct sockaddr *)address, sizeof *address) == 0 &&
                getsockname(fd, (struct sockaddr *)address, &(socklen_t){sizeof *address}) == 0 &&
                listen(fd, MAX_WORKERS) == 0,
            "listening");
    return fd;
}

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static int measure(const settings *s)
{
    timing *times = mmap(NULL, MAX_WORKERS * sizeof *times, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(times != MAP_FAILED, "mmap");
    struct sockaddr_in address;
    int listener = listen_on_loopback(s, &address);
    for (int i = 0; i < s->workers; i++) {
        pid_t child = fork();
        require(child >= 0, "fork");
        if (child)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(listener);
        run_worker(s, &address, &times[i]);
        _exit(0);
    }
    run_server(s, listener);
    for (int status; wait(&status) > 0;)
        if (status != 0)
            return 1;
    double *slowest = times->ms_per_step;
    for (int i = 1; i < s->workers; i++)
        for (int block = 0; block < BLOCKS; block++)
            slowest[block] = PSKV_MAX(slowest[block], times[i].ms_per_step[block]);
    qsort(slowest, BLOCKS, sizeof(double), compare_doubles);
    printf("{\"ms_per_step\": %.6g, \"blocks_us\": [[%" PRIu64 ", %" PRIu64 "]]}\n",
           slowest[BLOCKS / 2], times->began_us, times->ended_us);
    return 0;
}

int main(int argc, char **argv)
{
    settings s;
    pskv_error error = {.message = "it takes only flags"};
    pskv_arguments arguments = {.count = argc - 1, .words = argv + 1};
    pskv_options_default(flags, &s);
    if (pskv_options_parse(flags, 0, &arguments, &s, &error) != PSKV_OK || arguments.count) {
        fprintf(stderr, "wire-floor: %s\n", error.message);
        return 2;
    }
    errno = EINVAL;
    require(s.unreturned_bytes < s.bytes, "--unreturned-bytes must be below --bytes");
    if (!arguments.help)
        return measure(&s);
    pskv_options_help(flags, 0, stdout);
    return 0;
}
