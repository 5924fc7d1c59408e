/* When a save writes only its changes, and what it then takes over from the last checkpoint. */
#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/checkpoint/chain.h"
#include "tests/unit/support/folder.h"

enum {
    PARTS = 2,
    ALL_BYTES = 1 << 20
};

static uint64_t last_id;
static pskv_chain chain; /* of the last save */

static pskv_save_sizes changes_of(uint64_t bytes)
{
    return (pskv_save_sizes){last_id, ALL_BYTES, bytes, PARTS};
}

static void write_layer(pskv_manifest_writer *manifest, uint32_t layer, uint64_t bytes)
{
    static const char zeroes[ALL_BYTES];
    for (uint32_t part = 0; part < manifest->num_parts; part++) {
        pskv_file_name name = pskv_part_name(part, layer);
        pskv_digest digest;
        CU_ASSERT_FATAL(pskv_file_put(pskv_path_join(manifest->draft->text, name.text).text, zeroes,
                                      bytes / manifest->num_parts, &digest, NULL) == PSKV_OK);
        pskv_manifest_add_file(manifest, name.text, &digest);
    }
}

/* Returns whether it was full. Every file that its manifest names must be there. */
static bool save(pskv_save_sizes sizes)
{
    pskv_path draft;
    pskv_checkpoint written = {0};
    CU_ASSERT_FATAL(pskv_draft_begin(folder, &draft, NULL) == PSKV_OK);
    pskv_manifest_writer manifest = {
        &draft, {.states = &(pskv_bytes){0}, .count = 1}, 1, .num_parts = sizes.num_partitions};
    bool is_full = pskv_chain_plan(folder, sizes, &manifest);
    manifest.chain.id = ++last_id;
    if (manifest.chain.num_changes > 0)
        write_layer(&manifest, manifest.chain.num_changes, sizes.changed_bytes);
    if (is_full)
        write_layer(&manifest, 0, sizes.all_bytes);
    CU_ASSERT_FATAL(pskv_manifest_finish(&manifest, PSKV_OK, NULL) == PSKV_OK);
    CU_ASSERT_FATAL(pskv_manifest_read(&draft, &written, &(pskv_error){0}) == PSKV_OK);
    chain = written.chain;
    pskv_checkpoint_close(&written);
    CU_ASSERT_FATAL(pskv_draft_commit(&draft, NULL) == PSKV_OK);
    return is_full;
}

static void begin(void)
{
    make_folder();
    last_id = 0;
    CU_ASSERT(save(changes_of(0)) && chain.num_changes == 0);
}

static pskv_path newest_part(uint32_t part, uint32_t layer)
{
    pskv_path newest;
    CU_ASSERT_FATAL(pskv_directory_newest(folder, &newest, NULL, NULL) == PSKV_OK);
    return pskv_path_join(newest.text, pskv_part_name(part, layer).text);
}

static nlink_t links_to(uint32_t part, uint32_t layer)
{
    struct stat facts;
    CU_ASSERT_FATAL(stat(newest_part(part, layer).text, &facts) == 0);
    return facts.st_nlink;
}

static void small_changes_are_laid_over_links_to_the_last_files(void)
{
    begin();
    CU_ASSERT(!save(changes_of(100)) && !save(changes_of(100)));
    CU_ASSERT(chain.num_changes == 2 && chain.since[0] == 1 && chain.since[1] == 2);
    for (uint32_t layer = 0; layer < 3; layer++)
        CU_ASSERT(links_to(0, layer) == 3 - layer && links_to(1, layer) == 3 - layer);
    remove_folder();
}

static void large_changes_make_a_full_save_with_no_layer(void)
{
    begin();
    CU_ASSERT(save(changes_of(ALL_BYTES / 2 + 1)) && chain.num_changes == 0);
    remove_folder();
}

/* The layer beside the full save is for a serving job. */
static void a_chain_ends_before_it_is_twice_a_full_save(void)
{
    begin();
    for (int i = 0; i < 4; i++)
        CU_ASSERT_FALSE(save(changes_of(ALL_BYTES / 5)));
    CU_ASSERT(save(changes_of(ALL_BYTES / 5)));
    CU_ASSERT(chain.num_changes == 1 && chain.since[0] == 5 && links_to(0, 0) == 1);
    CU_ASSERT_FALSE(save(changes_of(ALL_BYTES / 5)));
    remove_folder();
}

static void a_chain_has_a_bounded_number_of_layers(void)
{
    begin();
    for (uint32_t i = 0; i <= PSKV_MAX_CHANGES; i++) {
        pskv_save_sizes sizes = changes_of(0);
        sizes.all_bytes *= i < PSKV_MAX_CHANGES ? 100 : 1;
        CU_ASSERT_EQUAL(save(sizes), i == PSKV_MAX_CHANGES);
    }
    remove_folder();
}

static void only_the_save_that_the_changes_follow_is_continued(void)
{
    begin();
    pskv_save_sizes sizes = changes_of(100);
    CU_ASSERT(!save(sizes) && save(sizes));
    sizes = changes_of(100);
    sizes.num_partitions++;
    CU_ASSERT(save(sizes));
    remove_folder();
}

static void a_file_that_was_changed_or_lost_is_not_passed_on(void)
{
    begin();
    const struct timespec later[] = {{.tv_nsec = UTIME_OMIT}, {.tv_sec = time(NULL) + 10}};
    CU_ASSERT_FATAL(utimensat(AT_FDCWD, newest_part(1, 0).text, later, 0) == 0);
    CU_ASSERT(save(changes_of(100)) && links_to(0, 0) == 1);
    CU_ASSERT_FATAL(unlink(newest_part(1, 1).text) == 0);
    CU_ASSERT(save(changes_of(100)) && links_to(0, 0) == 1);
    remove_folder();
}

/* The clock of files moves only every few milliseconds. */
static void a_file_that_is_touched_right_after_the_save_is_not_passed_on(void)
{
    begin();
    for (int turn = 0; turn < 100; turn++) {
        CU_ASSERT_FATAL(save((pskv_save_sizes){last_id, 1 << 16, 100, PARTS}));
        CU_ASSERT_FATAL(utimensat(AT_FDCWD, newest_part(0, 0).text, NULL, 0) == 0);
    }
    remove_folder();
}

UNIT_CASES(UNIT_CASE(small_changes_are_laid_over_links_to_the_last_files),
           UNIT_CASE(large_changes_make_a_full_save_with_no_layer),
           UNIT_CASE(a_chain_ends_before_it_is_twice_a_full_save),
           UNIT_CASE(a_chain_has_a_bounded_number_of_layers),
           UNIT_CASE(only_the_save_that_the_changes_follow_is_continued),
           UNIT_CASE(a_file_that_was_changed_or_lost_is_not_passed_on),
           UNIT_CASE(a_file_that_is_touched_right_after_the_save_is_not_passed_on))
