#include "worker/lib/core/known_keys.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/optimizer.h"

pskv_known_key *pskv_known_keys_usable(const pskv_known_keys *keys, const char *name)
{
    pskv_known_key *key = name ? pskv_map_get(&keys->by_name, name, strlen(name)) : NULL;
    return key && key->usable ? key : NULL;
}

void pskv_known_key_note_room(pskv_known_key *key, const pskv_optimizer *optimizer)
{
    size_t bytes = pskv_optimizer_state_bytes(optimizer, key->spec.dtype);
    key->state_bytes = (uint8_t)PSKV_MAX(key->state_bytes, bytes);
}

pskv_known_key *pskv_known_keys_learn(pskv_known_keys *keys, const pskv_key_spec *spec,
                                      const pskv_optimizer *optimizer)
{
    keys->by_id =
        pskv_memory_grow(keys->by_id, &keys->capacity, spec->id + 1, sizeof(pskv_known_key *));
    if (keys->by_id[spec->id])
        return keys->by_id[spec->id];
    pskv_known_key *key = pskv_memory_new(1, sizeof *key);
    key->spec = pskv_key_copy(spec);
    STAILQ_INIT(&key->ops);
    pskv_known_key_note_room(key, optimizer);
    if (optimizer->rule != PSKV_RULE_NONE)
        key->optimizer = pskv_optimizer_share(optimizer);
    keys->by_id[spec->id] = key;
    pskv_map_put(&keys->by_name, key->spec.name, strlen(key->spec.name), key);
    return key;
}

void pskv_known_keys_clear(pskv_known_keys *keys)
{
    for (size_t id = 0; id < keys->capacity; id++) {
        pskv_known_key *key = keys->by_id[id];
        if (!key)
            continue;
        pskv_buffer_unref(key->optimizer);
        pskv_buffer_unref(key->overruled);
        free(key->residual);
        free(key->restored_residual);
        free(key->pinned_residual);
        pskv_buffer_unref(key->codes);
        pskv_key_clear(&key->spec);
        free(key);
    }
    free(keys->by_id);
    pskv_map_clear(&keys->by_name);
}
