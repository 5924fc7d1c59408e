/* Who is let in, and what somebody on the wire can see or change. */
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/session/tls.h"
#include "tests/unit/support/net_rig.h"

#define OTHER_SECRET "fedcba9876543210fedcba9876543210"

static const pskv_net_config plain = {.security = PSKV_SECURITY_NONE};
static const pskv_net_config secret = {.secret = RIG_SECRET};
static const pskv_net_config encrypt = {.secret = RIG_SECRET, .security = PSKV_SECURITY_ENCRYPT};
static const pskv_net_config auth = {.secret = RIG_SECRET, .security = PSKV_SECURITY_AUTH};

static void check_refused(pskv_net_config listens, pskv_net_config dials, const char *listener_says,
                          const char *dialer_says)
{
    rig_side *listener = rig_listen(listens), *dialer = rig_dial(dials, listener->port);
    RIG_UNTIL(listener->refusals && dialer->refusals);
    rig_run_ms(20);
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%u", listener->port);
    ASSERT_CONTAINS(dialer->refusal.message, address);
    ASSERT_CONTAINS(dialer->refusal.message, dialer_says);
    ASSERT_CONTAINS(listener->refusal.message, "127.0.0.1");
    ASSERT_CONTAINS(listener->refusal.message, listener_says);
    CU_ASSERT(listener->ups == 0 && dialer->ups == 0);
    /* Once for each attempt. */
    RIG_UNTIL(pskv_net_count(listener->net).refused == dialer->refusals);
    rig_finish();
}

static void a_wrong_or_missing_secret_is_refused_at_both_ends(void)
{
    check_refused(secret, (pskv_net_config){.secret = OTHER_SECRET}, "secret is not this job's",
                  "secret is not the same");
    check_refused(secret, plain, "it has no secret", "this node has none");
    check_refused(plain, secret, "this node has none", "it has no secret");
}

static void another_protocol_is_refused_with_both_numbers(void)
{
    for (int i = 0; i < 2; i++) {
        pskv_net_config listens = i ? secret : plain, dials = listens;
        listens.protocol = 7;
        dials.protocol = 300;
        check_refused(listens, dials, "it speaks protocol 300 and this node speaks protocol 7",
                      "it speaks protocol 7 and this node speaks protocol 300");
    }
}

/* Makes each end seem to speak the other's protocol, as somebody on the path could. */
static void forward_with_numbers_swapped(rig_proxy *proxy, const uint32_t protocols[2])
{
    for (int from = 0; from < 2; from++) {
        rig_stream *stream = &proxy->streams[from];
        /* HELLO's type and number, then the start of a TLS record. */
        const uint8_t hello[] = {1, (uint8_t)protocols[from], 0, 0, 0, 0x16, 3};
        size_t size = stream->size - stream->forwarded;
        if (size == 0 || proxy->ends[1 - from] < 0)
            continue;
        uint8_t *fresh = stream->bytes + stream->forwarded;
        uint8_t *found = memmem(fresh, size, hello, sizeof hello);
        if (found)
            found[1] = (uint8_t)protocols[1 - from];
        send(proxy->ends[1 - from], fresh, size, MSG_NOSIGNAL);
        stream->forwarded = stream->size;
    }
}

static void a_forged_protocol_number_gives_other_keys(void)
{
    const uint32_t protocols[] = {7, 9};
    rig_side *listener = rig_listen((pskv_net_config){.protocol = 9, .secret = RIG_SECRET});
    rig_proxy *proxy = rig_proxy_new(listener->port);
    rig_side *dialer =
        rig_dial((pskv_net_config){.protocol = 7, .secret = RIG_SECRET}, proxy->port);
    proxy->streams[0].held = proxy->streams[1].held = true;
    RIG_UNTIL(
        (forward_with_numbers_swapped(proxy, protocols), listener->refusals || listener->ups));
    CU_ASSERT(listener->ups == 0 && dialer->ups == 0);
    ASSERT_CONTAINS(listener->first_refusal.message, "a frame was changed");
    rig_finish();
}

static void settings_agree_or_are_refused(void)
{
    const char *words[] = {"auto", "encrypt", "auth", "none"};
    /* Encrypted, Readable or refused, by the listener's setting and then the dialler's. */
    const char *outcomes[] = {"EER-", "EE--", "R-R-", "---R"};
    for (int i = 0; i < 16; i++) {
        pskv_net_config listens = {.secret = RIG_SECRET, .security = i / 4};
        pskv_net_config dials = {.secret = RIG_SECRET, .security = i % 4};
        char outcome = outcomes[i / 4][i % 4], says[2][80];
        if (outcome == '-') {
            for (int end = 0; end < 2; end++)
                snprintf(says[end], sizeof says[end],
                         "it has PSKV_SECURITY=%s and this node has PSKV_SECURITY=%s",
                         words[end ? i / 4 : i % 4], words[end ? i % 4 : i / 4]);
            check_refused(listens, dials, says[0], says[1]);
            continue;
        }
        rig_side *listener = rig_listen(listens),
                 *dialer = rig_join(dials, listener, listener->port);
        CU_ASSERT_EQUAL(rig_info(dialer, 1).encrypted, outcome == 'E');
        CU_ASSERT_EQUAL(rig_info(listener, listener->peer).encrypted, outcome == 'E');
        rig_finish();
    }
}

static void only_the_setting_none_runs_without_a_secret(void)
{
    for (pskv_security security = 0; security < PSKV_SECURITY_NONE; security++) {
        pskv_net *net;
        pskv_error error;
        pskv_net_config config = {.security = security, .secret = ""};
        CU_ASSERT_FATAL(pskv_net_create(&config, &net, &error) == PSKV_ERR_CONFIG);
        ASSERT_CONTAINS(error.message, "needs a secret");
    }
}

static void strangers_are_refused_and_counted_and_harm_nobody(void)
{
    pskv_net_config config = {.secret = RIG_SECRET, .handshake_ms = 1000};
    rig_side *listener = rig_listen(config), *dialer = rig_join(config, listener, listener->port);
    /* ZMTP 3.0 with the NULL mechanism. */
    const char zeromq[64] = "\xff\0\0\0\0\0\0\0\0\x7f\3\0NULL";
    const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    uint64_t noise[32], seed = 3;
    for (size_t i = 0; i < PSKV_COUNT(noise); i++)
        noise[i] = pskv_random_next(&seed);
    const struct iovec strangers[] = {{(void *)http, sizeof http - 1},
                                      {(void *)zeromq, sizeof zeromq},
                                      {noise, sizeof noise},
                                      {"", 0}};
    /* A health check, which connects and leaves, is not worth a word. */
    close(rig_tcp_connect(listener->port));
    rig_run_ms(50);
    for (size_t i = 0; i < PSKV_COUNT(strangers); i++) {
        int stranger = rig_tcp_connect(listener->port);
        size_t size = strangers[i].iov_len;
        CU_ASSERT_FATAL(write(stranger, strangers[i].iov_base, size) == (ssize_t)size);
        RIG_UNTIL(rig_tcp_is_closed(stranger) && listener->refusals > i);
        ASSERT_CONTAINS(listener->refusal.message,
                        size ? "does not speak pskv's protocol" : "did not finish the handshake");
        close(stranger);
    }
    rig_send(dialer, 1, MIB);
    rig_expect(listener, 1, MIB);
    CU_ASSERT_EQUAL(pskv_net_count(listener->net).refused, PSKV_COUNT(strangers));
    CU_ASSERT(listener->ups == 1 && listener->downs == 0);
    rig_finish();
}

static bool shows(const rig_stream *stream, const void *bytes, size_t size)
{
    return memmem(stream->bytes, stream->size, bytes, size) != NULL;
}

static void check_capture(pskv_net_config config, bool header_shows, bool payload_shows)
{
    rig_side *listener = rig_listen(config);
    rig_proxy *proxy = rig_proxy_new(listener->port);
    rig_side *sides[] = {rig_join(config, listener, proxy->port), listener};
    for (uint64_t id = 0; id < 8; id++) {
        size_t size = id & 2 ? 100000 : 300;
        pskv_net_send(sides[id % 2]->net, sides[id % 2]->peer, rig_message(id, size, 1 + id / 4));
        pskv_message *message = rig_take(sides[1 - id % 2]);
        CU_ASSERT_FATAL(rig_is_message(message, id, size));
        const rig_stream *stream = &proxy->streams[id % 2];
        CU_ASSERT_EQUAL(shows(stream, message->header.data, 8), header_shows);
        for (size_t at = 0; at + 8 <= size; at += size / 20)
            CU_ASSERT_EQUAL(shows(stream, message->parts[0].data + at, 8), payload_shows);
        CU_ASSERT_FALSE(shows(stream, RIG_SECRET, 16));
        pskv_message_free(message);
    }
    rig_finish();
}

static void a_capture_shows_only_what_the_setting_allows(void)
{
    check_capture(secret, false, false);
    check_capture(encrypt, false, false);
    check_capture(auth, false, true);
    check_capture((pskv_net_config){.secret = RIG_SECRET, .security = PSKV_SECURITY_NONE}, true,
                  true);
}

/* A link through a proxy, of which one direction is of interest. */
typedef struct tapped {
    rig_side *from, *to;
    rig_proxy *proxy;
    rig_stream *stream;
} tapped;

static tapped tap(pskv_net_config config, bool from_listener)
{
    rig_side *listener = rig_listen(config);
    rig_proxy *proxy = rig_proxy_new(listener->port);
    rig_side *dialer = rig_join(config, listener, proxy->port);
    return (tapped){from_listener ? listener : dialer, from_listener ? dialer : listener, proxy,
                    &proxy->streams[from_listener]};
}

static void expect_refusal_and_recovery(tapped link, size_t times)
{
    RIG_UNTIL(link.to->ups == times + 1 && link.from->ups == times + 1 && link.to->downs == times &&
              link.from->downs == times);
    CU_ASSERT(STAILQ_EMPTY(&link.to->inbox));
    CU_ASSERT_EQUAL(pskv_net_count(link.to->net).refused, times);
    CU_ASSERT_EQUAL(link.to->refusals, link.to->port ? times : 0);
    rig_send(link.from, times, 20000);
    rig_expect(link.to, times, 20000);
}

static void a_changed_frame_ends_the_session(void)
{
    /* Counted from ZeroMQ's two bytes before a short frame: type, carriage, renewal, spare, the
     * two sizes, block, header, tag or payload, and the far end. */
    const size_t places[] = {1, 2, 3, 4, 5, 9, 13, 17, 45, 56};
    for (int variant = 0; variant < 4; variant++) {
        bool large = variant / 2;
        tapped link = tap(encrypt, variant % 2);
        for (size_t i = 0; i <= PSKV_COUNT(places); i++) {
            size_t place = i < PSKV_COUNT(places) ? places[i] : large ? 20000 : 100;
            if (large && i > 0 && i < 8)
                continue;
            size_t times = link.to->downs + 1;
            link.stream->flip_at = link.stream->size + 2 + place;
            rig_send(link.from, 0, large ? 20000 : 50);
            rig_send(link.from, 1, 10);
            expect_refusal_and_recovery(link, times);
        }
        rig_finish();
    }
    tapped link = tap(auth, false);
    link.stream->flip_at = link.stream->size + 2 + 17;
    rig_send(link.from, 0, 20000);
    expect_refusal_and_recovery(link, 1);
    ASSERT_CONTAINS(link.to->refusal.message, "refused a message from 127.0.0.1");
    rig_finish();
}

static pskv_buffer *record_one(tapped link, uint64_t id)
{
    size_t start = link.stream->size;
    rig_send(link.from, id, 20000);
    rig_expect(link.to, id, 20000);
    return pskv_buffer_copy(link.stream->bytes + start, link.stream->size - start);
}

static void a_replayed_reflected_or_dropped_frame_ends_the_session(void)
{
    for (int variant = 0; variant < 4; variant++) {
        tapped link = tap(variant / 2 ? auth : encrypt, variant % 2);
        pskv_buffer *old = record_one(link, 1);
        rig_stream_append(link.stream, old->data, old->size);
        expect_refusal_and_recovery(link, 1);

        /* In the same place of a later session. */
        rig_proxy_cut(link.proxy);
        RIG_UNTIL(link.to->ups == 3 && link.from->ups == 3 && link.to->downs == 2);
        rig_stream_append(link.stream, old->data, old->size);
        RIG_UNTIL(link.to->ups == 4 && link.from->ups == 4 && link.to->downs == 3);
        CU_ASSERT_EQUAL(pskv_net_count(link.to->net).refused, 2);

        link.stream->held = true;
        size_t end = link.stream->size + old->size;
        rig_send(link.from, 1, 20000);
        RIG_UNTIL(link.stream->size == end);
        link.stream->forwarded = end;
        link.stream->held = false;
        rig_send(link.from, 2, 20000);
        RIG_UNTIL(link.to->ups == 5 && link.from->ups == 5 && link.to->downs == 4);
        CU_ASSERT_EQUAL(pskv_net_count(link.to->net).refused, 3);

        pskv_buffer *own = record_one(link, 3);
        rig_stream_append(&link.proxy->streams[1 - variant % 2], own->data, own->size);
        RIG_UNTIL(pskv_net_count(link.from->net).refused == 1);
        CU_ASSERT(STAILQ_EMPTY(&link.to->inbox) && STAILQ_EMPTY(&link.from->inbox));
        pskv_buffer_unref(own);
        pskv_buffer_unref(old);
        rig_finish();
    }
}

/* One side insists on encryption, and the other would follow a peer that asked for less. */
static void no_change_to_the_handshake_weakens_the_session(void)
{
    pskv_net_config listens = secret, dials = encrypt;
    listens.handshake_ms = dials.handshake_ms = 100;
    for (int direction = 0; direction < 2; direction++) {
        rig_side *listener = rig_listen(listens);
        rig_proxy *proxy = rig_proxy_new(listener->port);
        rig_stream *stream = &proxy->streams[direction];
        rig_join(dials, listener, proxy->port);
        /* The last of the TLS handshake, and every record after it. */
        size_t end = stream->size;
        for (size_t place = end - (direction ? 60 : 130); place <= end; place++) {
            rig_drop_latest();
            RIG_UNTIL(listener->ups == listener->downs && proxy->ends[0] < 0);
            stream->size = stream->forwarded = 0;
            stream->flip_at = place;
            rig_side *dialer = rig_dial(dials, proxy->port);
            RIG_UNTIL(dialer->ups > dialer->downs && listener->ups > listener->downs);
            CU_ASSERT(stream->flip_at == 0 && dialer->refusals == 0);
            CU_ASSERT(rig_info(dialer, 1).encrypted &&
                      rig_info(listener, listener->peer).encrypted);
        }
        CU_ASSERT(direction || pskv_net_count(listener->net).refused >= 100);
        rig_finish();
    }
}

/* RFC 5869 for one block, without the product's code. */
static void hkdf(const void *key, size_t size, const char *label, uint8_t out[32])
{
    uint8_t middle[32];
    char info[16];
    HMAC(EVP_sha256(), "pskv", 4, key, size, middle, NULL);
    int length = snprintf(info, sizeof info, "%s\1", label);
    HMAC(EVP_sha256(), middle, sizeof middle, (uint8_t *)info, (size_t)length, out, NULL);
}

static void a_captured_token_does_not_replace_the_secret(void)
{
    uint8_t right[32], wrong[32];
    hkdf(RIG_SECRET, strlen(RIG_SECRET), "token", right);
    hkdf(OTHER_SECRET, strlen(OTHER_SECRET), "token", wrong);
    rig_side *listener = rig_listen(secret);
    rig_proxy *proxy = rig_proxy_new(listener->port);
    rig_stream *stream = &proxy->streams[0];
    rig_side *dialer = rig_dial((pskv_net_config){.secret = OTHER_SECRET}, proxy->port);
    uint8_t *token = NULL;
    stream->held = true;
    for (uint64_t end_us = pskv_clock_us() + 20 * PSKV_SECOND;
         !token && pskv_clock_us() < end_us;) {
        rig_pump();
        token = stream->size ? memmem(stream->bytes, stream->size, wrong, PSKV_TOKEN_BYTES) : NULL;
        if (!token && stream->forwarded < stream->size)
            stream->forwarded += (size_t)send(proxy->ends[1], stream->bytes + stream->forwarded,
                                              stream->size - stream->forwarded, MSG_NOSIGNAL);
    }
    CU_ASSERT_FATAL(token != NULL);
    if (token)
        memcpy(token, right, PSKV_TOKEN_BYTES);
    stream->held = false;
    RIG_UNTIL(dialer->refusals && listener->refusals >= 2);
    CU_ASSERT(listener->ups == 0 && dialer->ups == 0);
    ASSERT_CONTAINS(listener->first_refusal.message, "did not prove that it has the job's secret");
    rig_finish();
}

static bool shake_hands(SSL *client, SSL *server)
{
    uint8_t bytes[2][4096];
    size_t size = 0;
    bool alive = true;
    for (int turn = 0; alive && turn < 4; turn++) {
        size_t room = sizeof bytes[0];
        alive = pskv_tls_step(turn % 2 ? server : client, bytes[turn % 2], size,
                              bytes[1 - turn % 2], &room);
        size = room;
    }
    pskv_seal sending = {0}, receiving = {0};
    bool keyed = alive && pskv_tls_export(client, PSKV_PROTOCOL, &sending, &receiving);
    pskv_seal_clear(&sending);
    pskv_seal_clear(&receiving);
    SSL_free(client);
    SSL_free(server);
    return keyed;
}

static void a_certificate_does_not_replace_the_secret(void)
{
    pskv_credentials own = {0}, impostor = {.context = SSL_CTX_new(TLS_server_method())};
    CU_ASSERT_FATAL(pskv_credentials_init(&own, RIG_SECRET, NULL) == PSKV_OK);
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    X509_gmtime_adj(X509_getm_notBefore(certificate), 0);
    X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
    CU_ASSERT(X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()) &&
              SSL_CTX_use_certificate(impostor.context, certificate) &&
              SSL_CTX_use_PrivateKey(impostor.context, key));
    CU_ASSERT(shake_hands(pskv_tls_new(&own, true), pskv_tls_new(&own, false)));
    CU_ASSERT_FALSE(shake_hands(pskv_tls_new(&own, true), pskv_tls_new(&impostor, false)));
    X509_free(certificate);
    EVP_PKEY_free(key);
    pskv_credentials_clear(&impostor);
    pskv_credentials_clear(&own);
}

static void records_are_sealed_as_the_manual_says(void)
{
    uint8_t key[32] = "a key of sixteen", clear[16] = "prefix", text[40] = "header and payload";
    pskv_seal seal = {0};
    CU_ASSERT_FATAL(pskv_seal_init(&seal, key, true));
    for (uint8_t record = 0; record < 6; record++) {
        uint8_t sealed[sizeof text], tag[PSKV_TAG_BYTES], opened[sizeof text];
        pskv_seal_begin(&seal, clear, sizeof clear);
        pskv_seal_pass(&seal, sealed, text, 7);
        pskv_seal_pass(&seal, sealed + 7, text + 7, sizeof text - 7);
        CU_ASSERT(pskv_seal_finish(&seal, tag));

        uint8_t nonce[12] = {record % 3};
        int size;
        EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
        CU_ASSERT(EVP_DecryptInit_ex(cipher, EVP_aes_128_gcm(), NULL, key, nonce) &&
                  EVP_DecryptUpdate(cipher, NULL, &size, clear, sizeof clear) &&
                  EVP_DecryptUpdate(cipher, opened, &size, sealed, sizeof sealed) &&
                  EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag) &&
                  EVP_DecryptFinal_ex(cipher, sealed, &size) == 1 &&
                  memcmp(opened, text, sizeof text) == 0);
        EVP_CIPHER_CTX_free(cipher);
        if (record % 3 == 2) {
            pskv_seal_renew(&seal);
            hkdf(key, PSKV_KEY_BYTES, "renew", key);
        }
    }
    pskv_seal_clear(&seal);
}

static void keys_are_renewed_as_they_wear(void)
{
    pskv_net_config config = encrypt;
    config.key_life_bytes = 100 * KIB;
    for (int direction = 0; direction < 2; direction++) {
        tapped link = tap(config, direction);
        size_t renewals = 0;
        for (uint64_t id = 0; id < 60; id++) {
            pskv_buffer *frames = record_one(link, id);
            renewals += frames->data[2 + 2];
            pskv_buffer_unref(frames);
        }
        /* Five records wear a key out, and the sixth announces the next. */
        CU_ASSERT(renewals == 10 && link.to->downs == 0);
        rig_finish();
    }
}

UNIT_CASES(UNIT_CASE(a_wrong_or_missing_secret_is_refused_at_both_ends),
           UNIT_CASE(another_protocol_is_refused_with_both_numbers),
           UNIT_CASE(a_forged_protocol_number_gives_other_keys),
           UNIT_CASE(settings_agree_or_are_refused),
           UNIT_CASE(only_the_setting_none_runs_without_a_secret),
           UNIT_CASE(strangers_are_refused_and_counted_and_harm_nobody),
           UNIT_CASE(a_capture_shows_only_what_the_setting_allows),
           UNIT_CASE(a_changed_frame_ends_the_session),
           UNIT_CASE(a_replayed_reflected_or_dropped_frame_ends_the_session),
           UNIT_CASE(no_change_to_the_handshake_weakens_the_session),
           UNIT_CASE(a_captured_token_does_not_replace_the_secret),
           UNIT_CASE(a_certificate_does_not_replace_the_secret),
           UNIT_CASE(records_are_sealed_as_the_manual_says),
           UNIT_CASE(keys_are_renewed_as_they_wear))
