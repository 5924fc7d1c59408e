#include "common/checkpoint/chain.h"

#include <string.h>
#include <unistd.h>

/* What a file costs beside its bytes. */
#define FILE_BYTES 4096

static bool is_servers(const pskv_checkpoint *last, uint32_t file)
{
    return file < last->num_partitions || file > last->num_parts;
}

static const char *name_of(const pskv_saved_file *file)
{
    return strrchr(file->path, '/') + 1;
}

/* A file that is newer than its manifest has been changed since, and must not be passed on. */
static bool can_continue(const pskv_checkpoint *last, pskv_save_sizes sizes)
{
    uint64_t bytes = sizes.changed_bytes;
    for (uint32_t i = 0; i < last->num_files; i++) {
        if (last->files[i].identity.changed_ns > last->manifest.changed_ns)
            return false;
        bytes += is_servers(last, i) ? last->files[i].digest.bytes + FILE_BYTES : 0;
    }
    return last->chain.id == sizes.since && last->num_partitions == sizes.num_partitions &&
           last->chain.num_changes < PSKV_MAX_CHANGES && bytes <= 2 * sizes.all_bytes;
}

static bool link_files(const pskv_checkpoint *last, const pskv_path *draft)
{
    uint32_t count = 0;
    while (count < last->num_files &&
           (!is_servers(last, count) ||
            link(last->files[count].path,
                 pskv_path_join(draft->text, name_of(&last->files[count])).text) == 0))
        count++;
    for (uint32_t i = 0; count < last->num_files && i < count; i++)
        unlink(pskv_path_join(draft->text, name_of(&last->files[i])).text);
    return count == last->num_files;
}

bool pskv_chain_plan(const char *directory, pskv_save_sizes sizes, pskv_manifest_writer *manifest)
{
    sizes.changed_bytes += (uint64_t)sizes.num_partitions * FILE_BYTES;
    if (sizes.since == 0 || sizes.changed_bytes > sizes.all_bytes / 2)
        return true;
    pskv_checkpoint last = {0};
    pskv_path path;
    bool continues = pskv_directory_newest(directory, &path, NULL, NULL) == PSKV_OK &&
                     pskv_manifest_read(&path, &last, &(pskv_error){0}) == PSKV_OK &&
                     can_continue(&last, sizes) && link_files(&last, manifest->draft);
    for (uint32_t i = 0; continues && i < last.num_files; i++)
        if (is_servers(&last, i))
            pskv_manifest_add_file(manifest, name_of(&last.files[i]), &last.files[i].digest);
    if (continues)
        manifest->chain = last.chain;
    manifest->chain.since[manifest->chain.num_changes++] = sizes.since;
    pskv_checkpoint_close(&last);
    return !continues;
}
