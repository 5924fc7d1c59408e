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

static host_counts count_hosts(const pskv_job *job, bool *is_beside)
{
    host_counts c = {pskv_memory_new(job->num_nodes, sizeof(host)),
                     .num_workers = job->num_workers};
    pskv_map by_name = {0};
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        const pskv_node *node = &job->workers[i];
        const char *name = node->join.host;
        host *own = pskv_map_get(&by_name, name, strlen(name));
        if (!own)
            pskv_map_put(&by_name, name, strlen(name), own = &c.hosts[c.num_hosts++]);
        if (node->role == PSKV_WORKER) {
            own->workers++;
            continue;
        }
        own->servers++;
        is_beside[node->rank] = own->workers > 0;
        (is_beside[node->rank] ? &c.beside : &c.apart)[0]++;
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

/* The partitions that a server has in each period, by whether its host has a worker. */
typedef struct shares {
    uint32_t beside, apart;
} shares;

static double load_of(const host_counts *c, shares each)
{
    double beside = (double)each.beside * c->beside;
    return busiest_link(c, beside / (beside + (double)each.apart * c->apart));
}

/* Smaller numbers come first, as they make for a shorter period. */
static shares best_shares(const host_counts *c, uint32_t most)
{
    shares even = {1, 1}, best = even;
    for (uint32_t greater = 1; greater <= most && c->beside && c->apart; greater++) {
        for (uint32_t lesser = 0; lesser < greater; lesser++) {
            const shares both[] = {{lesser, greater}, {greater, lesser}};
            for (size_t i = 0; i < PSKV_COUNT(both); i++)
                if (load_of(c, both[i]) < load_of(c, best) - 1e-9)
                    best = both[i];
        }
    }
    return load_of(c, best) * LEAST_GAIN < load_of(c, even) ? best : even;
}

void pskv_balance_partitions(pskv_partition_map *self)
{
    uint32_t num_servers = self->job->num_servers, most = self->num_partitions / num_servers;
    bool is_beside[PSKV_MAX_SERVERS];
    uint32_t dealt[PSKV_MAX_SERVERS] = {0}, next = 0;
    host_counts c = count_hosts(self->job, is_beside);
    shares best = best_shares(&c, self->is_even ? 0 : most);
    uint32_t greater = PSKV_MAX(best.beside, best.apart);
    self->job->has_unequal_shares = best.beside != best.apart;
    self->period = best.beside * c.beside + best.apart * c.apart;
    self->num_balanced = most / greater * self->period;
    self->num_spare = 0;
    /* Each pass deals a partition to the servers that have fallen behind their shares. Those that
     * are left over make the servers equal again, for tables. */
    for (uint32_t pass = 1; next < self->num_partitions; pass++) {
        for (uint32_t rank = 0; rank < num_servers; rank++) {
            uint32_t share = is_beside[rank] ? best.beside : best.apart;
            if (dealt[rank] < (pass <= most / greater * greater ? pass * share / greater : most)) {
                dealt[rank]++;
                self->holdings[next++].primary = rank;
                self->num_spare += pass > most;
            }
        }
    }
    free(c.hosts);
}
