/* Listing the servers' keys in a save's manifest. */
#pragma once

#include "common/checkpoint/manifest_writer.h"
#include "worker/lib/checkpoint/coordinator.h"

/* `unsent_rules` is as pskv_rules_unsent writes it. It leaves out the names in `replaced`. */
pskv_status pskv_describe_keys(pskv_store *store, pskv_manifest_writer *manifest,
                               pskv_bytes unsent_rules, const pskv_map *replaced,
                               pskv_error *error);
