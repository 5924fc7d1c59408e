/* A walk through JSON must agree with a parser of the whole text. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/checkpoint/json_walk.h"
#include "tests/unit/support/unit.h"

/* As in a manifest, it goes into the array "keys", and takes any other value whole. */
static json_t *walk_object(pskv_json_walk *walk)
{
    json_t *object = json_object();
    pskv_json_walk_enter(walk, '{');
    for (json_t *name; (name = pskv_json_walk_name(walk)); json_decref(name)) {
        bool is_list = strcmp(json_string_value(name), "keys") == 0;
        json_t *value = is_list ? json_array() : pskv_json_walk_value(walk);
        if (is_list)
            pskv_json_walk_enter(walk, '[');
        while (is_list && pskv_json_walk_has_more(walk, ']'))
            json_array_append_new(value, pskv_json_walk_value(walk));
        json_object_set_new(object, json_string_value(name), value);
    }
    return object;
}

/* Returns whether the text is sound. It gets memory of its exact size, for ASan to watch. */
static bool compare(const char *given, size_t size)
{
    char *text = memcpy(pskv_memory_must_have(malloc(size)), given, size);
    pskv_json_walk walk = {text, .end = text + size};
    json_t *walked = walk_object(&walk), *parsed = json_loadb(text, size, 0, NULL);
    bool is_sound = json_is_object(parsed);
    CU_ASSERT_EQUAL(pskv_json_walk_is_done(&walk), is_sound);
    CU_ASSERT(!is_sound || json_equal(walked, parsed));
    json_decref(walked);
    json_decref(parsed);
    free(text);
    return is_sound;
}

static const char sample[] = "{\"format\":2,\n\t\"keys\" : [ {\"a\":[1,\"]}\\\"\"]},-1.5e3,true "
                             ",\"\xc3\xa9\",null],\r\n \"n\":10}";

static void sound_texts_give_their_values(void)
{
    static const char *const texts[] = {sample, "{}", " { \"keys\":[ ] } \n", "{\"keys\":[7]}"};
    for (size_t i = 0; i < PSKV_COUNT(texts); i++)
        CU_ASSERT(compare(texts[i], strlen(texts[i])));
}

static void misplaced_signs_are_refused(void)
{
    static const char *const texts[] = {"[]",
                                        "{,}",
                                        "{\"a\":1,}",
                                        "{\"a\" 1}",
                                        "{1:2}",
                                        "{\"a\":1]",
                                        "{}{}",
                                        "{\"keys\":[1,]}",
                                        "{\"keys\":[,1]}",
                                        "{\"keys\":[1 2]}",
                                        "{\"keys\":[]\"a\":1}",
                                        "{\"keys\":[1}}"};
    for (size_t i = 0; i < PSKV_COUNT(texts); i++)
        CU_ASSERT_FALSE(compare(texts[i], strlen(texts[i])));
}

static void a_text_that_is_cut_short_is_refused(void)
{
    for (size_t size = 1; size < strlen(sample); size++)
        CU_ASSERT_FALSE(compare(sample, size));
}

static void a_text_that_lacks_any_one_byte_is_judged_as_a_parser_would(void)
{
    char text[sizeof sample];
    for (size_t gap = 0; gap < strlen(sample); gap++) {
        memcpy(mempcpy(text, sample, gap), sample + gap + 1, sizeof sample - gap - 1);
        compare(text, strlen(sample) - 1);
    }
}

UNIT_CASES(UNIT_CASE(sound_texts_give_their_values), UNIT_CASE(misplaced_signs_are_refused),
           UNIT_CASE(a_text_that_is_cut_short_is_refused),
           UNIT_CASE(a_text_that_lacks_any_one_byte_is_judged_as_a_parser_would))
