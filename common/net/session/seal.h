/* AES-128-GCM for one direction of one session. Records are numbered, and the number is the nonce,
 * so a record opens only once and in its place. */
#pragma once

#include <openssl/types.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PSKV_KEY_BYTES 16
#define PSKV_TAG_BYTES 16

/* Zeroes mean no key: bytes are then copied as they are, and there is no tag. */
typedef struct pskv_seal {
    EVP_CIPHER_CTX *cipher;
    bool failed;
    uint8_t key[PSKV_KEY_BYTES];
    uint64_t records, worn_bytes; /* under this key */
} pskv_seal;

/* HKDF-SHA256, with the salt "pskv" and `label` as its info. */
bool pskv_seal_derive(const void *secret, size_t secret_size, const char *label, uint8_t *key,
                      size_t key_size);

bool pskv_seal_init(pskv_seal *seal, const uint8_t key[PSKV_KEY_BYTES], bool sending);
/* Makes `single` a seal for only the next record, which seals `size` bytes, and moves `seal` past
 * that record. `single` may then be used on another thread. A failure leaves `seal` as it was. */
bool pskv_seal_split(pskv_seal *seal, size_t size, bool renews, pskv_seal *single);
/* Wipes the key and leaves zeroes. */
void pskv_seal_clear(pskv_seal *seal);
/* Moves on to the next key, from which this one cannot be found. */
void pskv_seal_renew(pskv_seal *seal);

static inline size_t pskv_seal_tag_bytes(const pskv_seal *seal)
{
    return seal->cipher ? PSKV_TAG_BYTES : 0;
}

/* A record is begun with the bytes that stay readable, passed through in pieces (`to` may be
 * `from`), and finished. Any failure on the way shows at the finish. */
void pskv_seal_begin(pskv_seal *seal, const uint8_t *clear, size_t size);
void pskv_seal_pass(pskv_seal *seal, uint8_t *to, const uint8_t *from, size_t size);
/* The sender's finish writes the tag, and the receiver's checks it. */
bool pskv_seal_finish(pskv_seal *seal, uint8_t *tag);
