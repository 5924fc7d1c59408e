/* The store of a table's chunk: the rows whose ids hash to it, which come into being as they are
 * used. Pushes and first values are records, each an id and a row. A query is a list of ids. */
#pragma once

#include "server/store/store.h"

extern const pskv_store_kind pskv_table_store;
