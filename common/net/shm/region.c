#include "common/net/shm/region.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/net/shm/memfd.h"

/* An allocation's header, which lies in a private page in front of its bytes. */
typedef struct allocation {
    pskv_region *region;
    uint8_t *data;
    size_t size; /* whole pages */
    bool in_file;
    uint64_t offset;
    uint64_t lent_in; /* the period in which it was last lent, or 0 */
} allocation;

typedef struct span {
    uint64_t offset, size;
} span;

struct pskv_region {
    pid_t process;
    int file;
    size_t page_bytes;
    pthread_mutex_t lock; /* guards all below */
    size_t references;
    bool recalled;
    uint64_t period, file_bytes;
    allocation **by_address; /* the allocations that are in the file */
    size_t count, capacity;
    span *gaps; /* free parts of the file, in order; the last is endless */
    size_t num_gaps, gaps_capacity;
};

pskv_region *pskv_region_new(bool shared)
{
    pskv_region *region = pskv_memory_new(1, sizeof *region);
    region->process = getpid();
    region->file = shared ? pskv_memfd_create("pskv-alloc", 0, true) : -1;
    region->page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    pthread_mutex_init(&region->lock, NULL);
    region->references = region->period = 1;
    region->gaps = pskv_memory_grow(NULL, &region->gaps_capacity, 1, sizeof(span));
    region->gaps[region->num_gaps++] = (span){0, INT64_MAX};
    return region;
}

void pskv_region_close(pskv_region *region)
{
    if (!region)
        return;
    pthread_mutex_lock(&region->lock);
    bool last = --region->references == 0;
    pthread_mutex_unlock(&region->lock);
    if (!last)
        return;
    if (region->file >= 0)
        close(region->file);
    pthread_mutex_destroy(&region->lock);
    free((void *)region->by_address);
    free(region->gaps);
    free(region);
}

int pskv_region_file(const pskv_region *region)
{
    return region->file;
}

/* How many allocations start at or below `address`. */
static size_t count_up_to(const pskv_region *region, uintptr_t address)
{
    size_t low = 0, high = region->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)region->by_address[middle]->data <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Grows it by at least half, as a peer maps the file anew whenever it has grown. */
static bool grow_file(pskv_region *region, uint64_t least_bytes)
{
    if (least_bytes <= region->file_bytes)
        return true;
    uint64_t bytes = PSKV_MAX(least_bytes, region->file_bytes + region->file_bytes / 2);
    if (!pskv_memfd_grow(region->file, bytes))
        return false;
    region->file_bytes = bytes;
    return true;
}

static bool map(const allocation *each, int flags, int file)
{
    return mmap(each->data, each->size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, file,
                (off_t)each->offset) != MAP_FAILED;
}

static void remove_gap(pskv_region *region, span *gap)
{
    memmove(gap, gap + 1, (--region->num_gaps - (size_t)(gap - region->gaps)) * sizeof *gap);
}

/* Returns whether the allocation can be used, be it in the file or not. */
static bool move_into_file(pskv_region *region, allocation *new)
{
    span *gap = region->gaps;
    while (gap->size < new->size)
        gap++;
    if (region->file < 0 || region->recalled || !grow_file(region, gap->offset + new->size))
        return true;
    new->offset = gap->offset;
    if (!map(new, MAP_SHARED, region->file))
        return false;
    new->in_file = true;
    *gap = (span){gap->offset + new->size, gap->size - new->size};
    if (gap->size == 0)
        remove_gap(region, gap);

    size_t place = count_up_to(region, (uintptr_t) new->data);
    region->by_address = (allocation **)pskv_memory_grow(
        (void *)region->by_address, &region->capacity, region->count + 1, sizeof(void *));
    memmove((void *)&region->by_address[place + 1], (void *)&region->by_address[place],
            (region->count++ - place) * sizeof(void *));
    region->by_address[place] = new;
    return true;
}

void *pskv_region_alloc(pskv_region *region, size_t size)
{
    size_t page = region->page_bytes;
    if (size > SIZE_MAX / 4)
        return NULL;
    size = (PSKV_MAX(size, 1) + page - 1) / page * page;
    /* Mapping it privately first has the system refuse it as it would refuse malloc. */
    uint8_t *start =
        mmap(NULL, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    allocation *new = (allocation *)(start + page) - 1;
    *new = (allocation){.region = region, .data = start + page, .size = size};
    pthread_mutex_lock(&region->lock);
    bool usable = move_into_file(region, new);
    region->references += usable;
    pthread_mutex_unlock(&region->lock);
    if (usable)
        return new->data;
    munmap(start, page + size);
    return NULL;
}

static void add_gap(pskv_region *region, span freed)
{
    region->gaps =
        pskv_memory_grow(region->gaps, &region->gaps_capacity, region->num_gaps + 1, sizeof freed);
    span *gap = region->gaps;
    while (gap->offset < freed.offset)
        gap++;
    memmove(gap + 1, gap, (region->num_gaps++ - (size_t)(gap - region->gaps)) * sizeof *gap);
    *gap = freed;
    if (gap->offset + gap->size == gap[1].offset) {
        gap->size += gap[1].size;
        remove_gap(region, gap + 1);
    }
    if (gap > region->gaps && gap[-1].offset + gap[-1].size == gap->offset) {
        gap[-1].size += gap->size;
        remove_gap(region, gap);
    }
}

static void leave_file(pskv_region *region, const allocation *gone)
{
    size_t place = count_up_to(region, (uintptr_t)gone->data) - 1;
    memmove((void *)&region->by_address[place], (void *)&region->by_address[place + 1],
            (--region->count - place) * sizeof(void *));
    if (region->recalled && gone->lent_in == region->period)
        return; /* a peer may yet read it */
    fallocate(region->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)gone->offset,
              (off_t)gone->size);
    add_gap(region, (span){gone->offset, gone->size});
}

void pskv_region_free(void *memory)
{
    const allocation *gone = (allocation *)memory - 1;
    pskv_region *region = gone->region;
    bool is_owner = region->process == getpid();
    if (is_owner && gone->in_file) {
        pthread_mutex_lock(&region->lock);
        leave_file(region, gone);
        pthread_mutex_unlock(&region->lock);
    }
    munmap(gone->data - region->page_bytes, region->page_bytes + gone->size);
    if (is_owner)
        pskv_region_close(region);
}

/* The allocation in the file that the bytes lie in, or NULL. */
static allocation *holder_of(const pskv_region *region, uintptr_t address, size_t size)
{
    size_t below = count_up_to(region, address);
    allocation *holder = below ? region->by_address[below - 1] : NULL;
    size_t start = holder ? address - (uintptr_t)holder->data : 0;
    return holder && start < holder->size && size <= holder->size - start ? holder : NULL;
}

bool pskv_region_lend(pskv_region *region, const void *bytes, size_t size, uint64_t *offset)
{
    pthread_mutex_lock(&region->lock);
    allocation *holder = region->recalled ? NULL : holder_of(region, (uintptr_t)bytes, size);
    if (holder) {
        holder->lent_in = region->period;
        *offset = holder->offset + (uint64_t)((const uint8_t *)bytes - holder->data);
    }
    pthread_mutex_unlock(&region->lock);
    return holder;
}

pskv_buffer *pskv_region_view(pskv_region *region, uint64_t address, size_t size)
{
    pthread_mutex_lock(&region->lock);
    const allocation *holder = holder_of(region, address, size);
    pskv_buffer *view = holder && holder->lent_in ? pskv_buffer_small(0) : NULL;
    if (view) {
        view->data = holder->data + (address - (uintptr_t)holder->data);
        view->size = size;
    }
    pthread_mutex_unlock(&region->lock);
    return view;
}

void pskv_region_settle(pskv_region *region)
{
    pthread_mutex_lock(&region->lock);
    region->period += !region->recalled;
    pthread_mutex_unlock(&region->lock);
}

/* Copying on write, page by page, loses nothing that another thread writes meanwhile. */
static void make_private(const pskv_region *region, const allocation *each)
{
    if (!map(each, MAP_PRIVATE | MAP_NORESERVE, region->file))
        return;
    for (size_t at = 0; at < each->size; at += region->page_bytes) {
        /* Not an atomic addition of 0, which clang turns into a read. */
        volatile uint8_t *byte = each->data + at;
        uint8_t seen = 0;
        while (!__atomic_compare_exchange_n(byte, &seen, seen, false, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED))
            continue;
    }
}

void pskv_region_recall(pskv_region *region)
{
    pthread_mutex_lock(&region->lock);
    for (size_t i = 0; i < region->count && !region->recalled; i++)
        if (region->by_address[i]->lent_in == region->period)
            make_private(region, region->by_address[i]);
    region->recalled = true;
    pthread_mutex_unlock(&region->lock);
}
