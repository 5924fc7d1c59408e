/* How much of each key the servers get, so that the busiest host's link carries least.
 *
 * A host with w of the W workers, whose servers hold a share x, sends w (1 - x) of the model for
 * its workers and (W - w) x for its servers, and receives as much. So a server beside a worker
 * should hold less than one that has a link to itself. With one worker and server on each of n
 * hosts, and k servers apart, the best shares are those of BytePS (Jiang et al., OSDI 2020). */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "scheduler/partitions/partitions.h"

#define SEARCH_STEPS 1000
/* A smaller gain is not worth unequal memory. */
#define LEAST_GAIN 1.02

typedef struct host {
    uint32_t workers, servers;
} host;

typedef struct host_counts {
    host *hosts;
    uint32_t num_hosts, num_workers;
    uint32_t beside, apart; /* servers that share a host with a worker, and the others */
} host_counts;

static host_counts count_hosts(pskv_job *job)
{
    host_counts c = {pskv_memory_new(job->num_nodes, sizeof(host)),
                     .num_workers = job->num_workers};
    pskv_map by_name = {0};
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        pskv_node *node = &job->workers[i];
        const char *name = node->join.host;
        host *own = pskv_map_get(&by_name, name, strlen(name));
        if (!own)
            pskv_map_put(&by_name, name, strlen(name), own = &c.hosts[c.num_hosts++]);
        if (node->role == PSKV_WORKER) {
            own->workers++;
            continue;
        }
        own->servers++;
        node->beside_worker = own->workers > 0;
        (node->beside_worker ? &c.beside : &c.apart)[0]++;
    }
    pskv_map_clear(&by_name);
    return c;
}

/* In models a step, if the servers beside workers hold `fraction` of it between them. */
static double busiest_link(const host_counts *c, double fraction)
{
    double most = 0;
    for (const host *h = c->hosts; h < c->hosts + c->num_hosts; h++) {
        double share = h->servers * (h->workers ? fraction / c->beside : (1 - fraction) / c->apart);
        most = fmax(most, h->workers * (1 - share) + (c->num_workers - h->workers) * share);
    }
    return most;
}

static pskv_shares best_shares(const host_counts *c)
{
    if (!c->beside || !c->apart)
        return PSKV_EQUAL_SHARES;
    double even = (double)c->beside / (c->beside + c->apart), best = even;
    double least = busiest_link(c, even);
    for (int step = 0; step <= SEARCH_STEPS; step++) {
        double fraction = (double)step / SEARCH_STEPS, load = busiest_link(c, fraction);
        if (load < least) {
            least = load;
            best = fraction;
        }
    }
    if (least * LEAST_GAIN > busiest_link(c, even))
        return PSKV_EQUAL_SHARES;
    double beside = best / c->beside, apart = (1 - best) / c->apart;
    return (pskv_shares){beside / fmax(beside, apart), apart / fmax(beside, apart)};
}

pskv_shares pskv_balance_shares(pskv_partition_map *self)
{
    if (self->shares.beside > 0 || self->shares.apart > 0)
        return self->shares;
    host_counts c = count_hosts(self->job);
    self->shares = self->job->num_servers <= PSKV_MAX_LAP ? best_shares(&c) : PSKV_EQUAL_SHARES;
    free(c.hosts);
    return self->shares;
}
