#include "common/base/random.h"

#include <openssl/rand.h>

#include "common/base/error.h"

uint64_t pskv_random_nonce(void)
{
    uint64_t nonce;
    PSKV_ASSERT(RAND_bytes((unsigned char *)&nonce, sizeof nonce) == 1);
    return nonce | 1;
}
