#include "common/net/shm/pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/base/memory.h"

#define LEAST_POOLED_BYTES ((size_t)64 << 10)
#define MOST_SPARE_BYTES ((size_t)256 << 20)

typedef struct pooled {
    pskv_buffer buffer;
    TAILQ_ENTRY(pooled) link;
    pskv_pool *pool;
    size_t capacity;
} pooled;

struct pskv_pool {
    pid_t process;
    pskv_region *region;
    pthread_mutex_t lock;                  /* guards all below */
    TAILQ_HEAD(spare_list, pooled) spares; /* the latest first */
    size_t spare_bytes, num_taken;
    bool is_closed;
};

pskv_pool *pskv_pool_new(pskv_region *region)
{
    pskv_pool *pool = pskv_memory_new(1, sizeof *pool);
    pool->process = getpid();
    pool->region = region;
    pthread_mutex_init(&pool->lock, NULL);
    TAILQ_INIT(&pool->spares);
    return pool;
}

static void remove_spare(pskv_pool *pool, pooled *spare)
{
    TAILQ_REMOVE(&pool->spares, spare, link);
    pool->spare_bytes -= spare->capacity;
}

static void free_oldest(pskv_pool *pool)
{
    pooled *oldest = TAILQ_LAST(&pool->spares, spare_list);
    remove_spare(pool, oldest);
    pskv_region_free(oldest->buffer.data);
    free(oldest);
}

/* Frees what it has no use for, and unlocks. */
static void leave(pskv_pool *pool)
{
    while (pool->spare_bytes > (pool->is_closed ? 0 : MOST_SPARE_BYTES))
        free_oldest(pool);
    bool is_last = pool->is_closed && pool->num_taken == 0;
    pthread_mutex_unlock(&pool->lock);
    if (is_last) {
        pthread_mutex_destroy(&pool->lock);
        free(pool);
    }
}

void pskv_pool_close(pskv_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->is_closed = true;
    leave(pool);
}

static void give_back(pskv_buffer *buffer)
{
    pooled *own = (pooled *)buffer;
    pskv_pool *pool = own->pool;
    if (pool->process != getpid()) /* a thread that this child lacks may hold the lock */
        return;
    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_HEAD(&pool->spares, own, link);
    pool->spare_bytes += own->capacity;
    pool->num_taken--;
    leave(pool);
}

/* The next batch is likely to be of about the same size, so a new one has some to spare. It takes
 * the place of one that is not in use: there are never more than were once needed together. */
static pooled *make(pskv_pool *pool, size_t size)
{
    if (pool->spare_bytes > 0)
        free_oldest(pool);
    size_t capacity = size + size / 4;
    uint8_t *data = pskv_region_alloc(pool->region, capacity);
    pooled *made = data ? pskv_memory_new(1, sizeof *made) : NULL;
    if (made)
        *made = (pooled){.buffer.data = data, .pool = pool, .capacity = capacity};
    return made;
}

pskv_buffer *pskv_pool_take(pskv_pool *pool, size_t size)
{
    if (!pool || size < LEAST_POOLED_BYTES || size > MOST_SPARE_BYTES / 2)
        return pskv_buffer_new(size);
    pthread_mutex_lock(&pool->lock);
    pooled *own = TAILQ_FIRST(&pool->spares);
    while (own && (own->capacity < size || own->capacity / 2 > size))
        own = TAILQ_NEXT(own, link);
    if (own)
        remove_spare(pool, own);
    else
        own = make(pool, size);
    pool->num_taken += own != NULL;
    pthread_mutex_unlock(&pool->lock);
    if (!own)
        return NULL;
    own->buffer = (pskv_buffer){
        .references = 1, .data = own->buffer.data, .size = size, .release = give_back};
    return &own->buffer;
}
