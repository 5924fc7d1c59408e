/* The type pskv._core.Store: opening and ending a store, and the table of all its methods. */
#pragma once

#include "store.h"

extern PyTypeObject pskv_py_store_type;
