/* The steps that every kind of push and pull takes on its way to becoming a call. */
#pragma once

#include "worker/lib/core/modules.h"

/* Checks what concerns the whole call, and makes one with room for `num_ops`. */
pskv_status pskv_transfer_begin(pskv_client *client, const pskv_transfer *transfer, size_t num_ops,
                                pskv_call **call, pskv_error *error);
/* For an op with a key, flags and bytes: checks that it may push, and gives it the key's rule. */
pskv_status pskv_transfer_prepare_push(const pskv_client *client, const pskv_transfer *transfer,
                                       pskv_op *op, pskv_error *error);
/* Marks a push that must be skipped, given the largest magnitude among its values. */
void pskv_transfer_judge(pskv_op *op, double largest);

/* exchange.c: pskv_client_prepare and pskv_call_load, for gradients and lookups. */
pskv_status pskv_exchange_prepare(pskv_client *client, const pskv_transfer *transfer,
                                  pskv_call **call, pskv_error *error);
pskv_status pskv_exchange_load(pskv_call *call, pskv_error *error);
