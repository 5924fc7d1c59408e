/* The value of a row that is new. It depends on the table's name and seed and on the row's id, and
 * is the same bits on every host. A 16-bit row is the float32 one, rounded to nearest. */
#pragma once

#include "common/model/key.h"

/* What stands for the name and the seed. */
uint64_t pskv_fill_salt(const pskv_key_spec *spec);
/* `row` need not be aligned. */
void pskv_fill_row(const pskv_key_spec *spec, uint64_t salt, uint64_t id, void *row);
