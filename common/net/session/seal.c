#include "common/net/session/seal.h"

#include <endian.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <string.h>

#define NONCE_BYTES 12
/* Counted for each record besides its bytes, which bounds the number of records under a key. */
#define RECORD_WEAR_BYTES 4096

bool pskv_seal_derive(const void *secret, size_t secret_size, const char *label, uint8_t *key,
                      size_t key_size)
{
    char digest[] = "SHA256", salt[] = "pskv";
    const OSSL_PARAM parameters[] = {
        OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, digest, 0),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_SALT, salt, strlen(salt)),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, (void *)secret, secret_size),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, (void *)label, strlen(label)),
        OSSL_PARAM_construct_end()};
    EVP_KDF *hkdf = EVP_KDF_fetch(NULL, "HKDF", NULL);
    EVP_KDF_CTX *context = hkdf ? EVP_KDF_CTX_new(hkdf) : NULL;
    bool derived = context && EVP_KDF_derive(context, key, key_size, parameters) == 1;
    EVP_KDF_CTX_free(context);
    EVP_KDF_free(hkdf);
    return derived;
}

static bool start(pskv_seal *seal, const EVP_CIPHER *algorithm, bool sending)
{
    seal->cipher = EVP_CIPHER_CTX_new();
    seal->failed |= !seal->cipher ||
                    EVP_CipherInit_ex(seal->cipher, algorithm, NULL, seal->key, NULL, sending) != 1;
    return !seal->failed;
}

bool pskv_seal_init(pskv_seal *seal, const uint8_t key[PSKV_KEY_BYTES], bool sending)
{
    memcpy(seal->key, key, sizeof seal->key);
    return start(seal, EVP_aes_128_gcm(), sending);
}

bool pskv_seal_split(pskv_seal *seal, size_t size, bool renews, pskv_seal *single)
{
    *single = *seal;
    /* Looking the algorithm up again would take a lock, which a forked child could inherit. */
    if (!start(single, EVP_CIPHER_CTX_get0_cipher(seal->cipher),
               EVP_CIPHER_CTX_is_encrypting(seal->cipher))) {
        pskv_seal_clear(single);
        return false;
    }
    seal->records++;
    seal->worn_bytes += RECORD_WEAR_BYTES + size;
    if (renews)
        pskv_seal_renew(seal);
    return true;
}

void pskv_seal_clear(pskv_seal *seal)
{
    EVP_CIPHER_CTX_free(seal->cipher);
    OPENSSL_cleanse(seal, sizeof *seal);
}

void pskv_seal_renew(pskv_seal *seal)
{
    if (!seal->cipher)
        return;
    uint8_t next[PSKV_KEY_BYTES] = {0};
    seal->failed |= !pskv_seal_derive(seal->key, sizeof seal->key, "renew", next, sizeof next) ||
                    EVP_CipherInit_ex(seal->cipher, NULL, NULL, next, NULL, -1) != 1;
    memcpy(seal->key, next, sizeof next);
    OPENSSL_cleanse(next, sizeof next);
    seal->records = seal->worn_bytes = 0;
}

void pskv_seal_begin(pskv_seal *seal, const uint8_t *clear, size_t size)
{
    if (!seal->cipher)
        return;
    uint8_t nonce[NONCE_BYTES] = {0};
    uint64_t number = htole64(seal->records++);
    memcpy(nonce, &number, sizeof number);
    int done;
    seal->failed |= EVP_CipherInit_ex(seal->cipher, NULL, NULL, NULL, nonce, -1) != 1 ||
                    EVP_CipherUpdate(seal->cipher, NULL, &done, clear, (int)size) != 1;
    seal->worn_bytes += RECORD_WEAR_BYTES;
}

void pskv_seal_pass(pskv_seal *seal, uint8_t *to, const uint8_t *from, size_t size)
{
    if (size == 0)
        return;
    if (seal->cipher) {
        int done;
        seal->failed |= EVP_CipherUpdate(seal->cipher, to, &done, from, (int)size) != 1;
        seal->worn_bytes += size;
    } else if (to != from) {
        memcpy(to, from, size);
    }
}

bool pskv_seal_finish(pskv_seal *seal, uint8_t *tag)
{
    EVP_CIPHER_CTX *cipher = seal->cipher;
    if (!cipher)
        return true;
    uint8_t rest[EVP_MAX_BLOCK_LENGTH];
    int done;
    if (EVP_CIPHER_CTX_is_encrypting(cipher))
        seal->failed |=
            EVP_CipherFinal_ex(cipher, rest, &done) != 1 ||
            EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, PSKV_TAG_BYTES, tag) != 1;
    else
        seal->failed |=
            EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, PSKV_TAG_BYTES, tag) != 1 ||
            EVP_CipherFinal_ex(cipher, rest, &done) != 1;
    return !seal->failed;
}
