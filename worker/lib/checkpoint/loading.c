#include "worker/lib/checkpoint/loading.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/checkpoint/feeder.h"

/* A saved chunk that so many of the job's overlap is read once, by this worker. */
#define MOST_READERS 2
#define TRIMMED_AT_ONCE 8192
#define NO_LAYER UINT32_MAX

/* The first layer that the servers do not have already. */
static uint32_t first_new_layer(const pskv_loading *self)
{
    const pskv_chain *chain = &self->checkpoint->chain;
    uint64_t held = self->reading ? self->reading->held_id : 0;
    for (uint32_t i = 0; held && i < chain->num_changes; i++)
        if (chain->since[i] == held)
            return i + 1;
    return 0;
}

/* The layer from which a key's pieces are loaded. Only tables can take changes alone. */
static uint32_t first_layer_of(const pskv_loading *self, size_t key)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    uint32_t layer = first_new_layer(self);
    bool has_changed = checkpoint->keys[key].from_worker, is_whole = has_changed;
    for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1]; i++) {
        has_changed |= checkpoint->pieces[i].layer >= layer;
        is_whole |= checkpoint->pieces[i].layer >= layer && checkpoint->pieces[i].counts.is_whole;
    }
    return !self->loaded[key] || !has_changed ? NO_LAYER : is_whole ? 0 : layer;
}

pskv_status pskv_loading_verify(const pskv_loading *self, bool all, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    bool *wanted = pskv_memory_new(checkpoint->num_files, sizeof *wanted);
    memset(wanted, all, checkpoint->num_files);
    wanted[checkpoint->num_parts] |= !self->reading;
    for (size_t key = 0; key < checkpoint->num_keys; key++) {
        uint32_t layer = first_layer_of(self, key);
        for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1]; i++)
            wanted[checkpoint->pieces[i].file] |= checkpoint->pieces[i].layer >= layer;
    }
    pskv_feeder *feeder = pskv_feeder_new(self->store, checkpoint, error);
    pskv_feeder_verify(feeder, wanted);
    free(wanted);
    return pskv_feeder_free(feeder);
}

/* With no pieces yet. The chunk goes on from the version and the state of `piece`. */
static pskv_source source_for(const pskv_loading *self, size_t key, uint32_t chunk,
                              const pskv_saved_piece *piece)
{
    const pskv_saved_key *saved = &self->checkpoint->keys[key];
    const pskv_key_spec *placed = self->placed[key];
    pskv_load load = {PSKV_LOAD_KEY,
                      self->reading ? *saved : pskv_piece_key(saved, piece),
                      .has_grown =
                          placed->rows != saved->spec.rows || placed->count != saved->spec.count,
                      .saved_rows = saved->spec.rows,
                      .key = placed->id,
                      .chunk = chunk};
    load.saved.version = piece->counts.version;
    load.saved.spec = *placed;
    load.saved.spec.optimizer = saved->spec.optimizer;
    return (pskv_source){load, .has_values_only = self->reading != NULL, saved->spec.ttl,
                         .files = self->checkpoint->files};
}

static void add_dense(const pskv_loading *self, pskv_feeder *feeder, size_t key)
{
    const pskv_key_spec *spec = self->placed[key];
    const pskv_saved_piece *first = &self->checkpoint->pieces[self->checkpoint->first_pieces[key]];
    const pskv_saved_piece *end =
        &self->checkpoint->pieces[self->checkpoint->first_pieces[key + 1]];
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        while (first + 1 < end && first[1].first <= pskv_key_chunk_start(spec, chunk))
            first++;
        pskv_source source = source_for(self, key, chunk, first);
        source.pieces = first;
        while (first + source.num_pieces < end &&
               first[source.num_pieces].first < pskv_key_chunk_start(spec, chunk + 1))
            source.num_pieces++;
        pskv_feeder_add_source(feeder, &source);
    }
}

/* The pieces of a table that are to be loaded. */
typedef struct saved_table {
    size_t key;
    uint32_t layer, num_chunks;
    pskv_saved_piece *pieces;
    size_t *starts; /* of each saved chunk's, and then their number */
    uint64_t num_rows;
    pskv_dropped_rows dropped;
} saved_table;

static saved_table list_table(const pskv_loading *self, size_t key)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    size_t first = checkpoint->first_pieces[key], end = checkpoint->first_pieces[key + 1],
           count = 0;
    uint32_t num_chunks = checkpoint->keys[key].num_chunks;
    pskv_chunk_counts counts;
    pskv_checkpoint_table_counts(checkpoint, key, &counts);
    saved_table table = {key,
                         first_layer_of(self, key),
                         num_chunks,
                         pskv_memory_new(end - first, sizeof(pskv_saved_piece)),
                         pskv_memory_new(num_chunks + 1, sizeof(size_t)),
                         counts.rows,
                         counts.dropped};
    for (size_t i = first; i < end; i++) {
        if (checkpoint->pieces[i].layer >= table.layer)
            table.pieces[count++] = checkpoint->pieces[i];
        table.starts[checkpoint->pieces[i].chunk + 1] = count;
    }
    return table;
}

/* Chunks share out one hash of the ids in order, so a chunk's rows are in neighbouring saved ones.
 * In a table that is cut otherwise than it was, all go on from the first saved chunk's state. */
static pskv_source table_source(const pskv_loading *self, const saved_table *table, uint32_t chunk)
{
    uint64_t saved = table->num_chunks, count = self->placed[table->key]->num_chunks;
    size_t first = table->starts[chunk * saved / count];
    size_t end = table->starts[((chunk + 1) * saved + count - 1) / count];
    pskv_source source =
        source_for(self, table->key, chunk, &table->pieces[saved == count ? first : 0]);
    source.pieces = table->pieces + first;
    source.num_pieces = end - first;
    source.key.dropped = table->dropped;
    source.key.expected_rows = table->num_rows / count;
    if (self->reading && self->reading->is_served)
        source.key.mode = table->layer > 0 ? PSKV_ROWS_KEPT : PSKV_ROWS_COMPARED;
    return source;
}

/* Gives each of the table's chunks its PSKV_LOAD_KEY, or the PSKV_LOAD_NO_MORE that that needs. */
static void tell_chunks(const pskv_loading *self, pskv_feeder *feeder, const saved_table *table,
                        pskv_load_kind kind)
{
    for (uint32_t chunk = 0; chunk < self->placed[table->key]->num_chunks; chunk++) {
        pskv_load load = table_source(self, table, chunk).key;
        load.kind = kind;
        if (kind == PSKV_LOAD_KEY || load.mode == PSKV_ROWS_COMPARED)
            pskv_feeder_add_load(feeder, self->placed[table->key], &load);
    }
}

static void add_rows(const pskv_loading *self, pskv_feeder *feeder, const saved_table *table)
{
    uint32_t num_chunks = self->placed[table->key]->num_chunks;
    bool is_dealt = num_chunks > MOST_READERS * table->num_chunks;
    for (uint32_t chunk = 0; chunk < (is_dealt ? table->num_chunks : num_chunks); chunk++) {
        pskv_source source = table_source(self, table, chunk);
        source.is_for_all_chunks = is_dealt;
        if (is_dealt) {
            source.pieces = table->pieces + table->starts[chunk];
            source.num_pieces = table->starts[chunk + 1] - table->starts[chunk];
        }
        pskv_feeder_add_source(feeder, &source);
    }
}

static void add_table(const pskv_loading *self, pskv_feeder *feeder, const saved_table *table)
{
    const pskv_key_spec *spec = self->placed[table->key];
    add_rows(self, feeder, table);
    uint64_t evicted = spec->max_bytes ? pskv_feeder_wait(feeder) : 0;
    if (evicted > 0)
        pskv_log_write(&self->store->log, PSKV_LOG_WARNING,
                       "table %s: its max_bytes of %s has no room for all %" PRIu64
                       " rows in %s, so the %" PRIu64 " least used were evicted",
                       pskv_quote(spec->name).text, pskv_phrase_bytes(spec->max_bytes).text,
                       pskv_checkpoint_count(self->checkpoint, table->key),
                       self->checkpoint->path.text, evicted);
}

/* Tables are emptied first and filled last, so that what does not fit is rows. */
static void load_keys(const pskv_loading *self, pskv_feeder *feeder)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    saved_table *tables = NULL;
    size_t count = 0, capacity = 0;
    for (size_t key = 0; key < checkpoint->num_keys; key++) {
        if (!checkpoint->keys[key].spec.table || first_layer_of(self, key) == NO_LAYER)
            continue;
        tables = pskv_memory_grow(tables, &capacity, count + 1, sizeof *tables);
        tables[count] = list_table(self, key);
        tell_chunks(self, feeder, &tables[count++], PSKV_LOAD_KEY);
    }
    pskv_feeder_wait(feeder);
    for (size_t key = 0; key < checkpoint->num_keys; key++)
        if (!checkpoint->keys[key].spec.table && first_layer_of(self, key) != NO_LAYER)
            add_dense(self, feeder, key);
    pskv_feeder_wait(feeder);
    for (size_t i = 0; i < count; i++)
        add_table(self, feeder, &tables[i]);
    pskv_feeder_wait(feeder);
    for (size_t i = 0; i < count; i++) {
        tell_chunks(self, feeder, &tables[i], PSKV_LOAD_NO_MORE);
        free(tables[i].pieces);
        free(tables[i].starts);
    }
    free(tables);
}

static void trim(pskv_store *store, uint32_t partition)
{
    pskv_checkpoint_op op = {PSKV_OP_TRIM, .size = TRIMMED_AT_ONCE}, done = op;
    pskv_status status = PSKV_OK;
    while (status == PSKV_OK && done.size > 0) {
        pskv_call *call = pskv_coordinator_start_op(store, partition, op, (pskv_slice){0});
        status = pskv_coordinator_finish_op(store, call, PSKV_OK, &done, NULL, NULL);
    }
}

pskv_status pskv_loading_run(const pskv_loading *self, pskv_error *error)
{
    /* Every partition must count the restore, for observers, even if it gets no key. */
    pskv_status status = pskv_coordinator_tell_all(
        self->store, (pskv_checkpoint_op){.verb = PSKV_OP_LOAD}, (pskv_slice){0}, PSKV_OK, error);
    if (status == PSKV_OK) {
        pskv_feeder *feeder = pskv_feeder_new(self->store, self->checkpoint, error);
        load_keys(self, feeder);
        status = pskv_feeder_free(feeder);
    }
    bool is_taken_back = status != PSKV_OK && self->reading && self->reading->is_served;
    for (uint32_t i = 0; is_taken_back && i < self->store->num_partitions; i++)
        trim(self->store, i);
    return pskv_coordinator_end(self->store, 0, status, error);
}
