/* pskv._core.Tensor: another framework's tensor, taken from a DLPack capsule. NumPy can take such
 * capsules too, but only in later versions, as read-only in most, and never of bfloat16. */
#pragma once

#include "call.h"

extern PyTypeObject pskv_py_tensor_type;
