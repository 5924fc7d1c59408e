/* The format of an export: one safetensors file with the values of keys, and metadata that says how
 * to read them. docs/checkpoints.md has it in full. */
#pragma once

#include "common/checkpoint/saved_key.h"

/* The entries of the metadata. Each key has one, whose name is the prefix and then its own. */
#define PSKV_EXPORT_FORMAT_ENTRY "pskv.export"
#define PSKV_EXPORT_SUM_ENTRY "pskv.checksum"
#define PSKV_EXPORT_KEY_PREFIX "pskv.key."

#define PSKV_EXPORT_FORMAT "1"
#define PSKV_EXPORT_IDS ".ids"
#define PSKV_EXPORT_ROWS ".rows"

/* The name of the tensor that holds PSKV_ARRAY_VALUE of a key, or PSKV_ARRAY_IDS of a table. */
pskv_tensor_name pskv_export_tensor_name(const pskv_saved_key *key, pskv_array array);

/* The text of a key's entry, which the caller frees. `padding_id` may be NULL. */
char *pskv_export_describe(const pskv_saved_key *key, const uint64_t *padding_id);
/* The reverse. The key has no optimizer, and a table loses no rows. Clear the key's spec
 * afterwards, also on failure. */
bool pskv_export_parse_key(const char *name, const char *text, pskv_saved_key *key);
