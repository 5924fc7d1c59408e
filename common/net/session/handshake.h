/* How a connection becomes a session: versions, then keys, then, under those keys, how much to
 * seal and whether to share memory. Statuses are as for pskv_session_receive. */
#pragma once

#include "common/net/session/session.h"

/* Sends the dialler's HELLO. */
pskv_status pskv_handshake_greet(pskv_session *session, pskv_error *error);
/* Takes in a message of the expected type, and notifies UP after the last. */
pskv_status pskv_handshake_receive(pskv_session *session, zmq_msg_t *frames, size_t count,
                                   pskv_error *error);
