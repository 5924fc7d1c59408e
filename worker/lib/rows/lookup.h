/* The ids of a batch's features: made distinct within each table, and dealt to its chunks. A
 * distinct id's number is its place, and a chunk's ids have neighbouring places. Every request on
 * a table starts from a lookup. Nothing in this folder knows the client, or needs its lock. */
#pragma once

#include "common/model/key.h"
#include "common/net/shm/pool.h"
#include "common/tensor/kernels.h"

/* What lookups borrow from their store. */
typedef struct pskv_row_context {
    const pskv_kernels *kernels;
    pskv_pool *pool; /* or NULL */
    uint32_t num_partitions;
} pskv_row_context;

/* One feature, as it is given. */
typedef struct pskv_id_list {
    const pskv_key_spec *spec; /* borrowed until the lookup's last use */
    size_t first;              /* the earliest list that it shares a table with, or else itself */
    const void *ids;           /* NULL stands for 0, 1, 2 and so on */
    pskv_id_layout layout;
    size_t count;
    pskv_padding padding;
    uint64_t padding_id;
    bool creates;
} pskv_id_list;

typedef struct pskv_lookup_feature {
    struct pskv_lookup_table *table;
    struct pskv_lookup_feature *next; /* of that table */
    pskv_padding padding;
    uint64_t padding_id;
    pskv_bag_list bags; /* as it was last pooled */
} pskv_lookup_feature;

typedef struct pskv_lookup_table {
    const pskv_key_spec *spec;
    pskv_lookup_feature *features; /* the first */
    bool creates;
    uint32_t num_chunks; /* as in the spec, which may be gone when the lookup is freed */
    uint32_t count;      /* of places */
    uint8_t *ids;        /* by place, as in a query */
    uint32_t *starts;    /* each chunk's first place, and then `count` */
    /* Once the lookup has room. A chunk's rows lie in that, or in the message that brought them. */
    uint8_t *room;          /* by place */
    pskv_buffer **messages; /* by chunk, each with a reference; or NULL */
    const void **rows;      /* by place */
} pskv_lookup_table;

struct pskv_lookup {
    atomic_uint references;
    pskv_row_context context;
    pskv_lookup_table *tables;
    size_t num_tables, num_features;
    pskv_buffer *numbers;   /* which has the places, the ids and the chunks' starts */
    pskv_buffer *room;      /* of all tables; or NULL */
    pskv_buffer *pointers;  /* their `messages` and `rows` */
    bool was_pulled;        /* or is being */
    atomic_size_t num_owed; /* pulls of one table that have begun and not ended */
    pskv_lookup_feature features[];
};

/* Refuses an id past the table's fixed number of rows. */
pskv_status pskv_id_list_check(const pskv_id_list *list, pskv_error *error);

/* Borrows the lists for the call. Release the result with pskv_lookup_free. */
pskv_status pskv_lookup_new(const pskv_row_context *context, const pskv_id_list *lists,
                            size_t count, pskv_lookup **lookup, pskv_error *error);
pskv_lookup *pskv_lookup_ref(pskv_lookup *lookup);
/* Gives it room for its rows, unless it has that. False when memory is refused. */
bool pskv_lookup_make_room(pskv_lookup *lookup);
/* Takes a reference to all of a chunk's rows. With no owner, says that they are in the room. */
void pskv_lookup_keep_rows(const pskv_lookup_table *table, uint32_t chunk, pskv_slice rows);
/* Frees what pooling has left in them. */
void pskv_lookup_forget_bags(pskv_bag_list *bags);
