/* The store of a dense key's chunk: its value, and its optimizer's state. */
#pragma once

#include "server/store/store.h"

extern const pskv_store_kind pskv_dense_store;
