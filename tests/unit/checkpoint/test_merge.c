/* The layers of a random history of a table's chunk must merge to its last state. */
#include <stdio.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/checkpoint/merge.h"
#include "tests/unit/support/unit.h"

enum {
    IDS = 60,
    MOST_LAYERS = 6,
    PIECES = 2 /* of each layer */
};

typedef enum kind {
    ABSENT,
    CANDIDATE,
    ROW
} kind;

typedef struct id_state {
    kind kind;
    uint32_t age, layer; /* the last is the latest that has it */
} id_state;

typedef struct history {
    uint64_t random, version;
    pskv_saved_key key;
    FILE *file;
    uint32_t num_layers;
    id_state states[MOST_LAYERS][IDS];
    pskv_saved_piece pieces[MOST_LAYERS * PIECES]; /* the latest layer's first */
} history;

static uint32_t roll(history *self, uint64_t bound)
{
    return (uint32_t)pskv_random_below(&self->random, bound);
}

static uint64_t id_of(uint32_t number)
{
    return number % 2 ? ~(uint64_t)number : number;
}

static uint32_t number_of(uint64_t id)
{
    return (uint32_t)(id < IDS ? id : ~id);
}

/* Returns how many ids it has removed. Some of them come again. */
static size_t change(history *self, uint32_t layer, uint64_t *removed)
{
    uint32_t ttl = (uint32_t)self->key.spec.ttl, versions = roll(self, 4);
    size_t num_removed = 0;
    self->version += versions;
    for (uint32_t i = 0; i < IDS; i++) {
        id_state state = self->states[layer ? layer - 1 : 0][i];
        state.age += ttl ? versions : 0;
        if (state.kind != ABSENT && roll(self, 5) == 0) {
            removed[num_removed++] = id_of(i);
            state.kind = ABSENT;
        }
        state.kind = state.age > ttl ? ABSENT : state.kind;
        if (roll(self, 3) == 0)
            state = (id_state){state.kind == ROW ? ROW : CANDIDATE + roll(self, 2),
                               roll(self, PSKV_MIN(versions, ttl) + 1), layer};
        self->states[layer][i] = state.kind == ABSENT ? (id_state){0} : state;
    }
    return num_removed;
}

static void put(history *self, pskv_saved_piece *piece, pskv_array array, const void *data,
                size_t count)
{
    piece->offsets[array] = (uint64_t)ftell(self->file);
    CU_ASSERT_FATAL(fwrite(data, pskv_saved_key_unit_bytes(&self->key, array), count, self->file) ==
                    count);
}

/* The first piece has the candidates and the removed ids. */
static void add_layer(history *self, uint32_t layer)
{
    uint64_t removed[IDS], ids[IDS];
    uint32_t ages[IDS];
    pskv_saved_candidate candidates[IDS];
    size_t num_removed = change(self, layer, removed), num_rows = 0, num_candidates = 0;
    for (uint32_t i = 0; i < IDS; i++) {
        const id_state *state = &self->states[layer][i];
        ids[num_rows] = id_of(i);
        ages[num_rows] = state->age;
        candidates[num_candidates] = (pskv_saved_candidate){id_of(i), 1, state->age};
        num_rows += state->layer == layer && state->kind == ROW;
        num_candidates += state->layer == layer && state->kind == CANDIDATE;
    }
    pskv_saved_piece *pieces = &self->pieces[(size_t)(self->num_layers - 1 - layer) * PIECES];
    size_t cuts[] = {0, roll(self, num_rows + 1), num_rows};
    for (size_t i = 0; i < PIECES; i++) {
        pieces[i] =
            (pskv_saved_piece){.layer = layer,
                               .first = i,
                               .count = cuts[i + 1] - cuts[i],
                               .counts = {.version = self->version, .is_whole = layer == 0}};
        put(self, &pieces[i], PSKV_ARRAY_IDS, ids + cuts[i], pieces[i].count);
        put(self, &pieces[i], PSKV_ARRAY_AGES, ages + cuts[i], pieces[i].count);
    }
    put(self, pieces, PSKV_ARRAY_CANDIDATES, candidates, pieces->num_candidates = num_candidates);
    put(self, pieces, PSKV_ARRAY_REMOVED, removed, pieces->num_removed = num_removed);
}

static void make_history(history *self, uint64_t seed)
{
    *self = (history){pskv_mix(seed), .key.spec = {.name = "t", .table = true, .min_count = 2},
                      .file = tmpfile()};
    CU_ASSERT_FATAL(self->file != NULL);
    self->key.spec.ttl = (uint64_t)roll(self, 2) * (1 + roll(self, 6));
    self->num_layers = 2 + roll(self, MOST_LAYERS - 1);
    for (uint32_t layer = 0; layer < self->num_layers; layer++)
        add_layer(self, layer);
    CU_ASSERT_FATAL(fflush(self->file) == 0);
}

/* Lays the layers from `first` on over `states`. Each id may come once. */
static void merge(history *self, uint32_t first, bool gives_candidates, id_state *states)
{
    pskv_saved_file file = {"part", .descriptor = fileno(self->file)};
    pskv_merge merging = {&self->key,
                          &file,
                          self->pieces,
                          (size_t)(self->num_layers - first) * PIECES,
                          1 + roll(self, 20),
                          gives_candidates,
                          .gives_removed = first > 0};
    const pskv_merged *block = &merging.block;
    bool has_come[IDS] = {false};
    do {
        CU_ASSERT_FATAL(pskv_merge_next(&merging, NULL) == PSKV_OK);
        for (size_t i = 0; i < block->count; i++) {
            uint32_t number = number_of(block->ids[i]);
            uint64_t placed = 0;
            if (block->array == PSKV_ARRAY_CANDIDATES)
                placed = block->candidates[block->places[i]].id;
            else
                pskv_piece_read(&file, &self->key, block->piece, block->array,
                                block->first + block->places[i], 1, &placed, NULL);
            CU_ASSERT_FATAL(number < IDS && !has_come[number] && placed == block->ids[i]);
            has_come[number] = true;
            states[number] = block->array == PSKV_ARRAY_REMOVED
                                 ? (id_state){0}
                                 : (id_state){block->array == PSKV_ARRAY_IDS ? ROW : CANDIDATE,
                                              block->ages[i], block->piece->layer};
        }
    } while (block->piece);
    pskv_merge_clear(&merging);
}

static void keep_rows(id_state *states)
{
    for (size_t i = 0; i < IDS; i++)
        states[i] = states[i].kind == ROW ? states[i] : (id_state){0};
}

static void all_layers_give_the_last_state(void)
{
    for (uint64_t seed = 0; seed < 500; seed++) {
        history made;
        id_state merged[IDS] = {0};
        make_history(&made, seed);
        merge(&made, 0, seed % 2, merged);
        id_state *last = made.states[made.num_layers - 1];
        if (seed % 2 == 0)
            keep_rows(last);
        CU_ASSERT_FATAL(memcmp(merged, last, sizeof merged) == 0);
        fclose(made.file);
    }
}

/* As in a serving job, whose rows age by themselves. */
static void the_later_layers_bring_earlier_rows_up_to_date(void)
{
    for (uint64_t seed = 0; seed < 500; seed++) {
        history made;
        make_history(&made, seed);
        uint32_t first = 1 + roll(&made, made.num_layers - 1);
        uint64_t ttl = made.key.spec.ttl;
        uint64_t held_version =
            made.pieces[(size_t)(made.num_layers - first) * PIECES].counts.version;
        id_state *held = made.states[first - 1], *last = made.states[made.num_layers - 1];
        for (size_t i = 0; ttl && i < IDS; i++)
            if ((held[i].age += (uint32_t)(made.version - held_version)) > ttl)
                held[i].kind = ABSENT;
        keep_rows(held);
        keep_rows(last);
        merge(&made, first, false, held);
        CU_ASSERT_FATAL(memcmp(held, last, sizeof made.states[0]) == 0);
        fclose(made.file);
    }
}

UNIT_CASES(UNIT_CASE(all_layers_give_the_last_state),
           UNIT_CASE(the_later_layers_bring_earlier_rows_up_to_date))
