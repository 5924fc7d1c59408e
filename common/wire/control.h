/* Messages between the scheduler and the other nodes. */
#pragma once

#include "common/base/host.h"
#include "common/base/message.h"
#include "common/model/key.h"
#include "common/model/role.h"
#include "common/net/net.h"
#include "common/wire/stats.h"

#define PSKV_JOB_NAME_BYTES 128
#define PSKV_OTHER_BUILD                                                                           \
    "and the scheduler do not understand each other: check that both run the same build of pskv"
/* Gathered bytes travel in parts of this size, so that a slow link never looks silent. */
#define PSKV_GATHER_PART_BYTES ((size_t)256 << 10)
/* That the worker who saves or restores has on their way at once. */
#define PSKV_OPEN_RESIDUAL_BLOCKS 8

typedef enum pskv_control_type {
    /* These are unnumbered, and may be lost. */
    PSKV_JOIN,    /* node: opens every session */
    PSKV_REFUSE,  /* scheduler: outcome */
    PSKV_BEAT,    /* both: report */
    PSKV_GOODBYE, /* node: it has seen END */
    /* The rest are numbered, and take effect once and in order. */
    PSKV_WELCOME,      /* scheduler */
    PSKV_ROUTE,        /* scheduler: route, and as a payload the 32-bit partitions there */
    PSKV_READY,        /* worker: every server answers */
    PSKV_START,        /* scheduler: generation; every worker is ready */
    PSKV_ASSIGN,       /* scheduler: assignment */
    PSKV_ALLOT,        /* scheduler: allotment */
    PSKV_ALLOTTED,     /* server: allotted */
    PSKV_ROSTER,       /* scheduler: roster, and a payload */
    PSKV_SERVING,      /* server: serving */
    PSKV_KEY_INIT,     /* worker: key */
    PSKV_KEY_RESTORE,  /* worker that restores: key and optimizer */
    PSKV_KEY_RULE,     /* worker: key and optimizer, for restarted workers to go on with */
    PSKV_KEY_FIND,     /* worker: key, by name alone, or with an empty name by id */
    PSKV_KEY_FOUND,    /* scheduler: key and optimizer */
    PSKV_KEY_UPLOAD,   /* scheduler: key; the worker is to store its value */
    PSKV_KEY_STORED,   /* worker: key, by name alone */
    PSKV_KEY_DENIED,   /* scheduler: key.query and outcome; with query 0, there is a new key */
    PSKV_KEY_RESERVE,  /* worker: key.query, and a payload of pskv_state_need */
    PSKV_KEY_RESERVED, /* scheduler: key.query and outcome, which is for all the keys or none */
    PSKV_ENTER,        /* worker: collective and rounds; it sits out from now on */
    PSKV_GATHER,       /* both: gather, and a payload */
    PSKV_ARRIVE,       /* worker: all its requests are answered */
    PSKV_RELEASE,   /* scheduler: outcome of the collective, the next generation, and was_alone */
    PSKV_PERFORM,   /* scheduler: this worker is to do the saving or restoring */
    PSKV_PERFORMED, /* worker: outcome, and is_saving */
    PSKV_SAVED, /* the worker that saves, and then the scheduler: outcome of a save that went on */
    PSKV_REENTER, /* scheduler: the generation has ended, but not this worker's collective */
    PSKV_SKIP,    /* scheduler: this restarted worker's restore has nothing to do */
    PSKV_PROBE,   /* scheduler: probe; is the worker really stuck? */
    PSKV_PROBED,  /* worker: probe and report */
    /* From the worker that saves or restores to another, by way of the scheduler: key, and block.
     */
    PSKV_RESIDUAL_READ,
    PSKV_RESIDUAL_ADD,  /* with a payload */
    PSKV_RESIDUAL_DONE, /* the answer: key.query; after a read, a payload, or none for zeroes */
    /* In a serving job. A checkpoint goes by the `restored_in` of the restore that loaded it. */
    PSKV_SERVED, /* the worker: served; the scheduler, to an observer: served.number */
    /* An observer, or the scheduler to the worker for all of them: it reads no checkpoint below
     * served.number, but those whose 32-bit numbers are the payload. */
    PSKV_READING,
    PSKV_STATS, /* node: stats */
    PSKV_FAIL,  /* node: outcome */
    PSKV_END    /* scheduler: outcome; the node may leave */
} pskv_control_type;

typedef enum pskv_collective {
    PSKV_BARRIER,
    PSKV_ALLGATHER,
    PSKV_SAVE,
    PSKV_RESTORE,
    PSKV_READ, /* of a checkpoint, as a first step of restoring it; it changes nothing */
    PSKV_CLOSE
} pskv_collective;

typedef struct pskv_join {
    pskv_role role;
    uint32_t rank;    /* or PSKV_NO_RANK */
    uint64_t nonce;   /* tells this process from any other */
    uint64_t job_id;  /* from WELCOME; 0 before it */
    uint64_t settled; /* the scheduler has acknowledged its messages up to this number */
    uint32_t num_workers, num_servers;
    char job[PSKV_JOB_NAME_BYTES], host[PSKV_HOST_BYTES];
    uint64_t beat_us; /* how often it wants to hear from the scheduler */
    bool only_asks;   /* a worker's launcher wants the master port, and no place in the job */
    /* Servers only. */
    char address[PSKV_ADDRESS_BYTES];
    uint16_t port;
    bool beside_scheduler; /* it came by loopback, so `address` means nothing on other hosts */
    uint64_t memory_bytes;
    pskv_memory_pools pools; /* that it shares with other servers; none if its memory was set */
} pskv_join;

typedef struct pskv_welcome {
    uint64_t job_id;
    uint32_t rank, incarnation; /* the first process of a rank is its incarnation 1 */
    uint32_t num_workers, num_servers, num_partitions, replicas;
    bool recovers; /* a scheduler that dies may come back */
    bool outlives; /* the job may go on after a worker or a server has died */
    bool serves;   /* its one worker only loads checkpoints, for observers */
    uint64_t beat_us;
    char host[PSKV_HOST_BYTES]; /* the scheduler's */
    uint16_t master_port;       /* all that a JOIN which only asks is told; 0 for none */
} pskv_welcome;

/* Where a server is. */
typedef struct pskv_route {
    uint32_t server;
    char host[PSKV_HOST_BYTES];
    char address[PSKV_ADDRESS_BYTES]; /* empty: wherever the worker finds the scheduler */
    uint16_t port;
} pskv_route;

typedef enum pskv_duty {
    PSKV_DUTY_NONE,
    PSKV_DUTY_BACKUP,
    PSKV_DUTY_PRIMARY
} pskv_duty;

/* What a server is to do for a partition. The epoch starts at 1, and grows whenever the partition
 * gets another primary or backup. */
typedef struct pskv_assignment {
    uint32_t partition, epoch;
    pskv_duty duty;
    pskv_route backup; /* for the primary; its port is 0 if there is none */
} pskv_assignment;

/* A server's share of the memory that it has in common with others. */
typedef struct pskv_allotment {
    uint64_t bytes;
    uint64_t primary_bytes; /* of those, for the keys of the partitions that it is the primary of */
    uint64_t dense_bytes;   /* of those again, promised to dense keys and their optimizers' state */
    uint64_t spare_bytes;   /* to be promised as well, if the tables leave room for them all */
} pskv_allotment;

/* A server's answer to an allotment. */
typedef struct pskv_allotted {
    uint64_t number;      /* of that message */
    uint64_t table_bytes; /* as in its statistics, at the moment of the promise */
} pskv_allotted;

/* What a dense key's optimizer is to keep for each element. */
typedef struct pskv_state_need {
    uint32_t key, bytes;
} pskv_state_need;

typedef enum pskv_backing {
    PSKV_BACKING_NONE, /* there is no backup, or it is still being filled */
    PSKV_BACKING_WHOLE,
    PSKV_BACKING_LOST,   /* the backup does not answer */
    PSKV_BACKING_NO_ROOM /* its server has none for the copy */
} pskv_backing;

/* A primary's word on its partition, whenever that changes. */
typedef struct pskv_serving {
    uint32_t partition, epoch;
    pskv_backing backing;
    uint64_t roster; /* the last that is in force, and whose past generations are all applied */
} pskv_serving;

/* Who takes part in rounds, once a worker has died. The payload has a standing for each rank. */
typedef struct pskv_roster {
    uint64_t number;
    uint32_t first_generation; /* everybody sits out those before it */
} pskv_roster;

#define PSKV_NO_GENERATION UINT32_MAX

typedef struct pskv_standing {
    uint32_t incarnation;      /* the only one that is heard; 0 while the rank is dead */
    uint32_t first_generation; /* in which it takes part */
} pskv_standing;

typedef enum pskv_wait_kind {
    PSKV_WAIT_NONE,
    PSKV_WAIT_TRANSFER,
    PSKV_WAIT_ROUND,
    PSKV_WAIT_STALENESS,
    PSKV_WAIT_INIT,
    PSKV_WAIT_COLLECTIVE
} pskv_wait_kind;

typedef struct pskv_pulse {
    /* Every thread that has used the store waits, with nothing in flight. */
    bool blocked;
    /* Changes whenever the worker starts or learns anything. */
    uint64_t progress;
    /* The longest of its waits. */
    pskv_wait_kind waits_for;
    pskv_collective collective;
    char key[PSKV_MAX_KEY_BYTES + 1];
    uint64_t waited_us;
} pskv_pulse;

typedef struct pskv_residual_block {
    uint32_t rank;
    uint64_t first, count; /* elements */
} pskv_residual_block;

/* The checkpoint that a serving job gives. */
typedef struct pskv_served {
    uint32_t number;    /* 0 for none */
    char path[256];     /* its end, if it is longer */
    uint64_t age_us;    /* since it was saved */
    pskv_error trouble; /* with a newer one */
} pskv_served;

typedef struct pskv_control {
    pskv_control_type type;
    uint64_t number;       /* from 1 in each direction; 0 if unnumbered */
    uint64_t acknowledged; /* the sender has all messages up to this number */
    union {
        pskv_join join;
        pskv_welcome welcome;
        pskv_route route;
        pskv_assignment assignment;
        pskv_roster roster;
        pskv_allotment allotment;
        pskv_allotted allotted;
        pskv_serving serving;
        pskv_served served;
        pskv_stats stats;
        struct {
            pskv_collective collective;
            uint64_t rounds; /* the most pushes to any sync key in this generation */
        };
        struct {
            uint64_t offset, total;
        } gather;
        struct {
            uint64_t query;
            uint64_t first_query; /* of the call that a look-up belongs to */
            pskv_key_spec spec;
            pskv_optimizer optimizer; /* the key's now, where its spec has the first */
            pskv_residual_block block;
            pskv_error outcome;
            uint32_t generation;
            bool
                was_alone; /* it saved or restored while others, who did not, went on with rounds */
            bool is_saving;          /* the save has its instant, and goes on until SAVED */
            uint64_t slow_rate;      /* bytes a second, if the links between hosts are slow; or 0 */
            bool has_unequal_shares; /* of the dense keys, among the servers */
        };
        struct {
            uint64_t probe;
            uint32_t deaths; /* in the scheduler's beat: that the job has survived */
            pskv_pulse report;
        };
    };
    pskv_slice payload; /* borrowed */
} pskv_control;

const char *pskv_collective_name(pskv_collective collective);

static inline bool pskv_control_is_numbered(pskv_control_type type)
{
    return type >= PSKV_WELCOME;
}

/* The message has its own reference to the payload. */
pskv_message *pskv_control_encode(pskv_control *control, uint64_t peer);
/* On success, call pskv_control_clear. The payload is borrowed from `message`. */
bool pskv_control_decode(const pskv_message *message, pskv_control *control);
void pskv_control_clear(pskv_control *control);

struct pskv_codec;
void pskv_codec_join(struct pskv_codec *codec, pskv_join *join);
void pskv_codec_state_need(struct pskv_codec *codec, pskv_state_need *need);
void pskv_codec_outcome(struct pskv_codec *codec, pskv_error *outcome);
