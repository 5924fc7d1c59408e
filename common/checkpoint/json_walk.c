#include "common/checkpoint/json_walk.h"

static void skip_space(pskv_json_walk *walk)
{
    while (walk->at < walk->end &&
           (*walk->at == ' ' || *walk->at == '\n' || *walk->at == '\r' || *walk->at == '\t'))
        walk->at++;
}

static bool take(pskv_json_walk *walk, char sign)
{
    skip_space(walk);
    bool is_there = walk->at < walk->end && *walk->at == sign;
    walk->at += is_there;
    return is_there;
}

void pskv_json_walk_enter(pskv_json_walk *walk, char bracket)
{
    walk->failed |= !take(walk, bracket);
    walk->is_first = true;
}

bool pskv_json_walk_has_more(pskv_json_walk *walk, char bracket)
{
    bool is_first = walk->is_first;
    walk->is_first = false;
    if (walk->failed || take(walk, bracket))
        return false;
    walk->failed = !is_first && !take(walk, ',');
    return !walk->failed;
}

json_t *pskv_json_walk_value(pskv_json_walk *walk)
{
    json_error_t place;
    size_t flags = JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES;
    json_t *value =
        walk->failed ? NULL : json_loadb(walk->at, (size_t)(walk->end - walk->at), flags, &place);
    walk->failed = !value;
    walk->at += value ? (unsigned)place.position : 0;
    return value;
}

json_t *pskv_json_walk_name(pskv_json_walk *walk)
{
    if (!pskv_json_walk_has_more(walk, '}'))
        return NULL;
    json_t *name = pskv_json_walk_value(walk);
    if (json_is_string(name) && take(walk, ':'))
        return name;
    walk->failed = true;
    json_decref(name);
    return NULL;
}

bool pskv_json_walk_is_done(pskv_json_walk *walk)
{
    skip_space(walk);
    return !walk->failed && walk->at == walk->end;
}
