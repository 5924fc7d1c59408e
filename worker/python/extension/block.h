/* pskv._core.Block: memory from pskv_shared_alloc, as an object with the buffer protocol. */
#pragma once

#include "store.h"

extern PyTypeObject pskv_py_block_type;
