/* pskv-worker checkpoint: looking at a checkpoint, with no job. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "common/checkpoint/export_file.h"
#include "common/model/optimizer.h"
#include "worker/cli/checkpoint/export.h"
#include "worker/cli/commands.h"
#include "worker/cli/common/whole_file.h"

static const char usage[] =
    "usage: pskv-worker checkpoint inspect DIR\n"
    "       pskv-worker checkpoint verify DIR\n"
    "       pskv-worker checkpoint export DIR FILE [KEY...]\n\n"
    "DIR is a checkpoint, or a directory of them, whose newest is meant. To inspect or\n"
    "verify an export, name its file instead.\n\n"
    "  inspect  lists the layers, the keys and the sizes of the workers' states\n"
    "  verify   checks every byte against its checksum\n"
    "  export   verifies, and writes the values of all keys, or of those named, to one\n"
    "           safetensors file; - is standard output. A table becomes NAME.ids and NAME.rows\n";

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static pskv_phrase phrase_size(const pskv_checkpoint *checkpoint)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < checkpoint->num_files; i++)
        bytes += checkpoint->files[i].digest.bytes;
    return pskv_phrase_bytes(bytes);
}

static void print_table(const pskv_checkpoint *checkpoint, size_t number)
{
    const pskv_key_spec *spec = &checkpoint->keys[number].spec;
    pskv_chunk_counts counts;
    pskv_checkpoint_table_counts(checkpoint, number, &counts);
    uint64_t rows = counts.rows, candidates = counts.candidates;
    pskv_dropped_rows dropped = counts.dropped;
    printf("  %" PRIu64 " row%s, %" PRIu64 " candidate%s, %" PRIu64 " expired, %" PRIu64
           " evicted, %" PRIu64 " deleted",
           rows, plural(rows), candidates, plural(candidates), dropped.expired, dropped.evicted,
           dropped.deleted);
    if (spec->min_count > 1)
        printf("; min_count %u", spec->min_count);
    if (spec->ttl > 0)
        printf("; ttl %" PRIu64, spec->ttl);
    if (spec->max_bytes > 0)
        printf("; max_bytes %" PRIu64, spec->max_bytes);
    putchar('\n');
}

static void print_key(const pskv_checkpoint *checkpoint, size_t number)
{
    const pskv_saved_key *key = &checkpoint->keys[number];
    const pskv_key_spec *spec = &key->spec;
    uint64_t rows[] = {pskv_checkpoint_count(checkpoint, number), spec->count};
    printf("%s %s: %s %s, version %" PRIu64, spec->table ? "table" : "key",
           pskv_quote(spec->name).text, pskv_dtype_name(spec->dtype),
           pskv_phrase_shape(spec->table ? rows : spec->shape, spec->table ? 2 : spec->ndim).text,
           key->version);
    if (spec->optimizer.rule != PSKV_RULE_NONE)
        printf(", %s", pskv_optimizer_describe(&spec->optimizer).text);
    putchar('\n');
    if (spec->table && !checkpoint->is_export)
        print_table(checkpoint, number);
}

/* Such as "layers: 2 GiB in full, then changes of 3 MiB, 40 KiB". */
static void print_layers(const pskv_checkpoint *checkpoint)
{
    if (checkpoint->chain.num_changes == 0)
        return;
    for (uint32_t layer = 0; layer <= checkpoint->chain.num_changes; layer++) {
        uint64_t bytes = 0;
        for (uint32_t part = 0; part < checkpoint->num_partitions; part++)
            bytes += checkpoint->files[pskv_checkpoint_file(checkpoint, part, layer)].digest.bytes;
        printf("%s%s",
               layer == 0   ? "layers: "
               : layer == 1 ? " in full, then changes of "
                            : ", ",
               pskv_phrase_bytes(bytes).text);
    }
    putchar('\n');
}

static pskv_status inspect_export(const pskv_checkpoint *checkpoint)
{
    printf("%s: %s, an export\n", checkpoint->path.text, phrase_size(checkpoint).text);
    for (size_t key = 0; key < checkpoint->num_keys; key++)
        print_key(checkpoint, key);
    return PSKV_OK;
}

static pskv_status inspect(const pskv_checkpoint *checkpoint, const pskv_arguments *rest,
                           pskv_error *error)
{
    (void)rest;
    if (checkpoint->is_export)
        return inspect_export(checkpoint);
    pskv_bytes *states;
    pskv_status status = pskv_checkpoint_states(checkpoint, &states, error);
    if (status != PSKV_OK)
        return status;
    uint64_t private_bytes = 0;
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        const pskv_saved_key *key = &checkpoint->keys[i];
        private_bytes += key->is_private * key->spec.count * pskv_dtype_size(key->spec.dtype);
    }
    uint32_t num_servers =
        checkpoint->num_servers ? checkpoint->num_servers : checkpoint->num_partitions;
    printf("%s: %s, saved at %s by %u worker%s and %u server%s\n", checkpoint->path.text,
           phrase_size(checkpoint).text, checkpoint->created, checkpoint->num_workers,
           plural(checkpoint->num_workers), num_servers, plural(num_servers));
    print_layers(checkpoint);
    for (size_t key = 0; key < checkpoint->num_keys; key++)
        if (!checkpoint->keys[key].is_private)
            print_key(checkpoint, key);
    if (private_bytes > 0)
        printf("private tensors of workers: %s\n", pskv_phrase_bytes(private_bytes).text);
    for (uint32_t rank = 0; rank < checkpoint->num_workers; rank++)
        if (states[rank].data)
            printf("worker %u: %s of state\n", rank, pskv_phrase_bytes(states[rank].size).text);
        else
            printf("worker %u: was in a barrier, or had closed\n", rank);
    free(states);
    return status;
}

static pskv_status verify(const pskv_checkpoint *checkpoint, const pskv_arguments *rest,
                          pskv_error *error)
{
    (void)rest;
    pskv_bytes *states = NULL;
    pskv_status status =
        checkpoint->is_export ? PSKV_OK : pskv_checkpoint_states(checkpoint, &states, error);
    if (status != PSKV_OK)
        return status;
    free(states);
    printf("%s is whole: %zu key%s, %s\n", checkpoint->path.text, checkpoint->num_keys,
           plural(checkpoint->num_keys), phrase_size(checkpoint).text);
    return PSKV_OK;
}

static bool lies_in(const pskv_checkpoint *checkpoint, const char *given)
{
    char resolved[PATH_MAX];
    const char *path = realpath(given, resolved) ? resolved : given;
    pskv_path parent = pskv_path_join(path[0] == '/' ? "" : ".", path);
    strrchr(parent.text, '/')[1] = '\0';
    struct stat a, b;
    return stat(parent.text, &a) == 0 && stat(checkpoint->path.text, &b) == 0 &&
           a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

typedef struct verifier {
    const pskv_checkpoint *checkpoint;
    pskv_error outcome;
    pthread_t thread;
    bool has_thread;
} verifier;

static void *run_verifier(void *argument)
{
    verifier *self = argument;
    self->outcome.status = pskv_checkpoint_verify(self->checkpoint, &self->outcome);
    pskv_directory_suggest_older(&self->checkpoint->path, &self->outcome);
    return NULL;
}

/* Returns the verifier's failure, which may be the cause of any other, or else `status`. */
static pskv_status await_verifier(verifier *self, pskv_status status, pskv_error *error)
{
    if (self->has_thread)
        pthread_join(self->thread, NULL);
    if (self->outcome.status == PSKV_OK)
        return status;
    *error = self->outcome;
    return error->status;
}

static pskv_status check_export(const pskv_checkpoint *checkpoint, const char *path,
                                pskv_error *error)
{
    if (checkpoint->is_export)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s is an export already: name the directory of a checkpoint",
                         checkpoint->path.text);
    if (strcmp(path, "-") == 0 && isatty(STDOUT_FILENO))
        return pskv_fail(error, PSKV_ERR_CONFIG, "standard output is a terminal: name a file");
    if (strcmp(path, "-") != 0 && lies_in(checkpoint, path))
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s is inside the checkpoint, which later saves remove: export elsewhere",
                         path);
    return PSKV_OK;
}

/* A draft can be taken back, so it is written while the checkpoint is being verified. Any other
 * output is not touched before that is over. */
static pskv_status export(const pskv_checkpoint *checkpoint, const pskv_arguments *rest,
                          pskv_error *error)
{
    const char *path = rest->words[0];
    char *const *names = rest->words + 1;
    size_t num_names = (size_t)rest->count - 1;
    pskv_status status = check_export(checkpoint, path, error);
    if (status != PSKV_OK)
        return status;
    verifier check = {.checkpoint = checkpoint};
    if (strcmp(path, "-") != 0 && pskv_whole_file_needs_draft(path))
        check.has_thread =
            pskv_thread_start("pskv-verify", run_verifier, &check, &check.thread, NULL) == PSKV_OK;
    if (!check.has_thread) {
        run_verifier(&check);
        if ((status = await_verifier(&check, PSKV_OK, error)) != PSKV_OK)
            return status;
    }
    if (strcmp(path, "-") == 0)
        return pskv_export_write(checkpoint, names, num_names, stdout, "to standard output", error);
    pskv_whole_file file;
    status = pskv_whole_file_open(path, &file, error);
    if (status == PSKV_OK)
        status = pskv_export_write(checkpoint, names, num_names, file.stream, path, error);
    return pskv_whole_file_close(&file, await_verifier(&check, status, error), error);
}

typedef struct action {
    const char *name, *operands;
    bool verifies_first, takes_more;
    pskv_status (*run)(const pskv_checkpoint *, const pskv_arguments *rest, pskv_error *);
} action;

static const action actions[] = {
    {"inspect", "DIR", false, false, inspect},
    {"verify", "DIR", true, false, verify},
    {"export", "DIR FILE [KEY...]", false, true, export},
};

static pskv_status open_named(const char *name, bool verifies, pskv_checkpoint *checkpoint,
                              pskv_error *error)
{
    if (pskv_export_is_meant(name))
        return pskv_export_open(name, checkpoint, error);
    pskv_path path;
    pskv_status status = pskv_directory_newest(name, &path, NULL, error);
    if (status != PSKV_OK)
        return status;
    if ((status = pskv_checkpoint_open(&path, verifies, checkpoint, error)) != PSKV_OK)
        pskv_directory_suggest_older(&path, error);
    return status;
}

static pskv_status run(const action *chosen, const pskv_arguments *arguments, pskv_error *error)
{
    pskv_arguments rest = {.count = arguments->count - 2, .words = arguments->words + 2};
    if (chosen->takes_more ? rest.count < 1 : rest.count != 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "expected: checkpoint %s %s", chosen->name,
                         chosen->operands);
    pskv_checkpoint checkpoint = {0};
    pskv_status status =
        open_named(arguments->words[1], chosen->verifies_first, &checkpoint, error);
    if (status == PSKV_OK)
        status = chosen->run(&checkpoint, &rest, error);
    pskv_checkpoint_close(&checkpoint);
    return status;
}

pskv_status pskv_command_checkpoint(pskv_arguments *arguments, pskv_error *error)
{
    pskv_status status = pskv_options_parse(&(pskv_option){0}, 0, arguments, NULL, error);
    if (status != PSKV_OK)
        return status;
    if (arguments->help) {
        fputs(usage, stdout);
        return PSKV_OK;
    }
    for (size_t i = 0; i < PSKV_COUNT(actions) && arguments->count > 0; i++)
        if (strcmp(arguments->words[0], actions[i].name) == 0)
            return run(&actions[i], arguments, error);
    return pskv_fail(error, PSKV_ERR_CONFIG,
                     "expected inspect, verify or export after \"checkpoint\": --help says more");
}
