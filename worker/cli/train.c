/* pskv-worker train: reads the flags, and trains the kind of model that they name. */
#include "worker/cli/train/dense/train.h"
#include "worker/cli/commands.h"
#include "worker/cli/train/sparse/train.h"

pskv_status pskv_command_train(pskv_arguments *arguments, pskv_error *error)
{
    pskv_train_flags flags;
    pskv_status status = pskv_train_flags_parse(arguments, &flags, error);
    if (status == PSKV_OK && !arguments->help)
        status = flags.sparse ? pskv_sparse_train(&flags, error) : pskv_dense_train(&flags, error);
    pskv_reader_flags_free(&flags.reader);
    return status;
}
