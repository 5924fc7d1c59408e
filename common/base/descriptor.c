#include "common/base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

static struct {
    pthread_once_t once;
    pthread_mutex_t mutex;
    pskv_descriptor *entries;
    size_t count, capacity;
    uint64_t forks;
} list = {.once = PTHREAD_ONCE_INIT, .mutex = PTHREAD_MUTEX_INITIALIZER};

pskv_descriptor pskv_descriptor_identify(int number)
{
    struct stat status;
    if (fstat(number, &status) != 0 || !S_ISSOCK(status.st_mode))
        return (pskv_descriptor){0};
    return (pskv_descriptor){number, status.st_dev, status.st_ino};
}

static bool refers_to(int number, const pskv_descriptor *descriptor)
{
    struct stat status;
    return descriptor->inode && fstat(number, &status) == 0 && status.st_ino == descriptor->inode &&
           status.st_dev == descriptor->device;
}

static void before_fork(void)
{
    pthread_mutex_lock(&list.mutex);
    list.forks++;
}

static void unlock(void)
{
    pthread_mutex_unlock(&list.mutex);
}

/* Only async-signal-safe calls: the parent had other threads. */
static void in_child(void)
{
    int saved = errno;
    for (size_t i = 0; i < list.count; i++)
        if (refers_to(list.entries[i].number, &list.entries[i]))
            close(list.entries[i].number);
    list.count = 0;
    unlock();
    errno = saved;
}

static void install(void)
{
    pthread_atfork(before_fork, unlock, in_child);
}

static void lock(void)
{
    pthread_once(&list.once, install);
    pthread_mutex_lock(&list.mutex);
}

void pskv_descriptor_register(const pskv_descriptor *descriptor)
{
    if (!descriptor->inode)
        return;
    lock();
    list.entries =
        pskv_memory_grow(list.entries, &list.capacity, list.count + 1, sizeof *list.entries);
    list.entries[list.count++] = *descriptor;
    unlock();
}

void pskv_descriptor_forget(pskv_descriptor *descriptor)
{
    if (!descriptor->inode)
        return;
    lock();
    for (size_t i = 0; i < list.count; i++) {
        if (list.entries[i].number == descriptor->number &&
            list.entries[i].inode == descriptor->inode) {
            list.entries[i] = list.entries[--list.count];
            break;
        }
    }
    if (list.count == 0) {
        free(list.entries);
        list.entries = NULL;
        list.capacity = 0;
    }
    unlock();
    *descriptor = (pskv_descriptor){0};
}

uint64_t pskv_descriptor_count_forks(void)
{
    lock();
    uint64_t forks = list.forks;
    unlock();
    return forks;
}

static void act_on(const pskv_descriptor *descriptor, void (*act)(int number))
{
    /* Closing a copy of somebody's file would drop their locks on it, so look first. */
    if (!refers_to(descriptor->number, descriptor))
        return;
    /* Unlike the number, a copy cannot come to mean another socket between check and use. With no
     * descriptor to spare, that small risk is better than a connection that never ends. */
    int copy = fcntl(descriptor->number, F_DUPFD_CLOEXEC, 0);
    int number = copy >= 0 ? copy : descriptor->number;
    if (refers_to(number, descriptor))
        act(number);
    if (copy >= 0)
        close(copy);
}

static void sever(int number)
{
    shutdown(number, SHUT_RDWR);
}

void pskv_descriptor_sever(const pskv_descriptor *descriptor)
{
    act_on(descriptor, sever);
}

static void use_reno(int number)
{
    static const char name[] = "reno"; /* which every kernel has, and lets everyone use */
    setsockopt(number, IPPROTO_TCP, TCP_CONGESTION, name, sizeof name - 1);
}

void pskv_descriptor_stop_pacing(const pskv_descriptor *descriptor)
{
    act_on(descriptor, use_reno);
}

bool pskv_descriptor_has_unsent(const pskv_descriptor *descriptor)
{
    int bytes = 0;
    return refers_to(descriptor->number, descriptor) &&
           ioctl(descriptor->number, SIOCOUTQNSD, &bytes) == 0 && bytes > 0;
}
