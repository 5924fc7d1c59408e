#define REAL double
#define REAL_MIN DBL_MIN
#define REAL_WORD int64_t
#define REAL_ABS fabs
#define REAL_SQRT sqrt
#define REAL_LOOPS pskv_float64_
#include "common/tensor/loops/real.h"
