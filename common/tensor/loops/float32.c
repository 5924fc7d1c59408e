#define REAL float
#define REAL_MIN FLT_MIN
#define REAL_SQRT sqrtf
#define REAL_LOOPS pskv_float32_
#include "common/tensor/loops/real.h"
