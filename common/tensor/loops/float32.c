#define REAL float
#define REAL_MIN FLT_MIN
#define REAL_WORD int32_t
#define REAL_ABS fabsf
#define REAL_SQRT sqrtf
#define REAL_LOOPS pskv_float32_
#include "common/tensor/loops/real.h"
