/* Keeps the OpenSSL that a wheel carries from reading openssl.cnf. That file is written for the
 * system's OpenSSL, and may ask for providers and options that ours lacks. */

#include <openssl/crypto.h>

/* The first call into OpenSSL settles both options. Its clean-up at exit would pull its tables
 * from under a thread that is sealing. */
__attribute__((constructor)) static void ignore_system_configuration(void)
{
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, NULL);
}
