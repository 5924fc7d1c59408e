/* The commands of pskv-worker. Each takes the words after its name, and answers --help itself.
 * PSKV_ERR_CONFIG means that the command line or the environment is wrong. */
#pragma once

#include "common/config/options.h"

pskv_status pskv_command_train(pskv_arguments *arguments, pskv_error *error);
pskv_status pskv_command_bench(pskv_arguments *arguments, pskv_error *error);
pskv_status pskv_command_shard(pskv_arguments *arguments, pskv_error *error);
pskv_status pskv_command_checkpoint(pskv_arguments *arguments, pskv_error *error);
pskv_status pskv_command_serve(pskv_arguments *arguments, pskv_error *error);
