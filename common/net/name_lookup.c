#include "common/net/name_lookup.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

typedef struct request {
    pskv_name_lookup lookup;
    atomic_int references; /* the caller's and the thread's */
    char host[];
} request;

void pskv_name_lookup_free(pskv_name_lookup *lookup)
{
    if (lookup && --((request *)lookup)->references == 0)
        free(lookup);
}

static void *resolve(void *argument)
{
    request *own = argument;
    pskv_address_resolve(own->host, false, &own->lookup.addresses, &own->lookup.error);
    own->lookup.done = true;
    pskv_name_lookup_free(&own->lookup);
    return NULL;
}

pskv_name_lookup *pskv_name_lookup_start(const char *host)
{
    request *new = pskv_memory_new(1, sizeof *new + strlen(host) + 1);
    memcpy(new->host, host, strlen(host) + 1);
    new->references = 2;
    pthread_t thread;
    if (pskv_address_resolve(host, true, &new->lookup.addresses, NULL) != PSKV_OK &&
        pskv_thread_start("pskv-lookup", resolve, new, &thread, &new->lookup.error) == PSKV_OK) {
        pthread_detach(thread);
    } else {
        new->references = 1;
        new->lookup.done = true;
    }
    return &new->lookup;
}
