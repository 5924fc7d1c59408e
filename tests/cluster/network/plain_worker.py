"""A worker written from docs/protocol.md and docs/transport.md, which shares no code with pskv.

It joins only jobs with PSKV_SECURITY=none and no secret, has no shared memory or reconnection, and
makes one call at a time on float32 sync keys.
"""

import collections
import enum
import itertools
import math
import secrets
import struct
import time

import msgpack
import numpy as np
import zmq

PROTOCOL = 4
HELLO, FINISH, OFFER, ANSWER, CONFIRM, DATA, PADDING = range(1, 8)
SECURITY_NONE = 3
RECORD = struct.Struct("<BBBBIII")
PIECE = struct.Struct("<IIIIQdIHHII")
ANNOUNCEMENT = struct.Struct("<IIIIQQIHHII")
INIT, PUSH, PULL, RECEIPT, REFUSED = (1 << bit for bit in (0, 1, 2, 7, 8))
DEFERRED, INVITED, SIT_OUT = (1 << bit for bit in (13, 14, 15))
BARRIER, CLOSE = 0, 5
FLOAT32, SYNC, RULE_ADD = 1, 1, 2
HEARTBEAT_US = 500_000
PATIENCE_MS = 90_000
IDLE_PULSE = (0, 0, 0, 0, "", 0)

Control = enum.IntEnum(
    "Control",
    """JOIN REFUSE BEAT GOODBYE WELCOME ROUTE READY START ASSIGN ALLOT ALLOTTED ROSTER SERVING
    KEY_INIT KEY_RESTORE KEY_RULE KEY_FIND KEY_FOUND KEY_UPLOAD KEY_STORED KEY_DENIED KEY_RESERVE
    KEY_RESERVED ENTER GATHER ARRIVE RELEASE PERFORM PERFORMED SAVED REENTER SKIP PROBE PROBED
    RESIDUAL_READ RESIDUAL_ADD RESIDUAL_DONE SERVED READING STATS FAIL END""",
    start=0,
)
Data = enum.IntEnum("Data", "REQUESTS ANSWERS PING PONG", start=0)


class Session:
    def __init__(self, context, address, port):
        self.socket = context.socket(zmq.DEALER)
        self.socket.rcvtimeo, self.socket.reconnect_ivl = PATIENCE_MS, 10
        self.socket.plain_username = b"pskv"
        self.socket.plain_password = b"none"
        self.socket.connect(f"tcp://{address}:{port}")
        hello = struct.pack("<BI", HELLO, PROTOCOL)
        self.socket.send(hello)
        assert self.socket.recv() == hello
        self.socket.send(bytes([FINISH]))
        terms = struct.pack("<BI", SECURITY_NONE, 0)
        self._send_record(OFFER, terms + bytes(16 + 16))
        assert self._receive_record() == (ANSWER, terms, b"")
        self._send_record(CONFIRM, bytes(2))

    def send(self, fields, payload=b""):
        self._send_record(DATA, b"".join(map(msgpack.packb, fields)), payload)

    def receive(self):
        kind, header, payload = self._receive_record()
        if kind == PADDING:
            return None
        assert kind == DATA
        unpacker = msgpack.Unpacker()
        unpacker.feed(header)
        return list(unpacker), payload

    def _send_record(self, kind, header, payload=b""):
        prefix = RECORD.pack(kind, 0, 0, 0, len(header), len(payload), 0)
        self.socket.send(prefix + header + payload)

    def _receive_record(self):
        frame, *second = self.socket.recv_multipart()
        kind, where, _, _, header_size, payload_size, _ = RECORD.unpack_from(frame)
        end = RECORD.size + header_size
        assert where == len(second)
        payload = second[0] if second else frame[end:]
        assert len(payload) == payload_size
        return kind, frame[RECORD.size : end], payload


class Key:
    def __init__(self, fields):
        self.fields = fields
        self.serial = self.pushes = 0
        rest = iter(fields)

        def take(count):
            return list(itertools.islice(rest, count))

        _name, _dtype, ndim = take(3)
        self.shape = take(ndim)
        _reduce, _mode, _staleness, rule = take(4)
        self.optimizer = [rule, *take(17)] if rule else []
        _compression, _unsaved, table = take(3)
        table_fields = take(9 if table else 0)
        self.id, self.first_partition, chunk_elements, self.spread = take(4)
        self.starts = list(range(0, math.prod(self.shape), chunk_elements))
        self.num_chunks = table_fields[-1] if table else len(self.starts)
        self.id_format = "<I" if table and 0 < table_fields[3] <= 2**32 else "<Q"

    def cut(self, value):
        return [part.tobytes() for part in np.split(value.astype("<f4").ravel(), self.starts[1:])]

    def join(self, chunks):
        return np.frombuffer(b"".join(chunks), "<f4").reshape(self.shape)

    def chunk_of(self, row):
        row = (row ^ row >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        row = (row ^ row >> 27) * 0x94D049BB133111EB % 2**64
        row ^= row >> 31
        return (row >> 32) * self.num_chunks >> 32

    def group(self, ids):
        """For each chunk, the positions in `ids` of its rows."""
        groups = [[] for _ in range(self.num_chunks)]
        for position, row in enumerate(ids):
            groups[self.chunk_of(row)].append(position)
        return groups


class Worker:
    def __init__(self, context, address, port, rank, workers, servers, host):
        self.keys = {}
        self.announces = False  # its pushes, whose bytes then wait to be invited
        self.invitations = 0
        self._scheduler = Session(context, address, port)
        self._servers = []
        self._partitions = {}  # the session of each one's server
        self._control, self._data = collections.deque(), collections.deque()
        self._sent = self._taken = self._next_beat = 0
        self._queries, self._sit_outs = itertools.count(1), itertools.count(1)

        identity = (0, rank, secrets.randbits(64), 0, 0)
        self._tell(
            Control.JOIN, *identity, workers, servers, "", host, HEARTBEAT_US, 0, "", 0, 0, 0, 0
        )
        self._job, self.rank, self._incarnation, *_ = self._expect(Control.WELCOME)
        for _ in range(servers):
            _, _, server_address, port, partitions = self._expect(Control.ROUTE)
            session = Session(context, server_address or address, port)
            self._servers.append(session)
            self._partitions.update((p, session) for (p,) in struct.iter_unpack("<I", partitions))
            self._send(session, Data.PING, 0, 0)
            assert self._next(self._data) == (Data.PONG, [0, 0], b"")
        self._tell(Control.READY, 0)
        self._generation, *_ = self._expect(Control.START)

    def init(self, name, value):
        self._init(name, value.shape, [0], [0], lambda key: key.cut(value))

    def init_table(self, name, dim, rows=None):
        """A table of zeroes, to which pushes are added."""
        optimizer = [RULE_ADD, 0, 0, 0, *[0.0] * 12, 1.0, 0.0]
        table = [1, 0, 0.0, 0, rows or 0, 0, 1, 0, 0, 0]
        self._init(name, [dim], optimizer, table, lambda key: [b""] * key.num_chunks)

    def pull(self, name):
        key = self.keys[name]
        return key.join(self._request(key, PULL, [b""] * key.num_chunks))

    def pushpull(self, name, value):
        key = self.keys[name]
        return key.join(self._request(key, PUSH | PULL, key.cut(value)))

    def push_rows(self, name, ids, values):
        key = self.keys[name]
        records = [
            struct.pack(key.id_format, row) + value.astype("<f4").tobytes()
            for row, value in zip(ids, values, strict=True)
        ]
        self._request(key, PUSH, [b"".join(records[i] for i in group) for group in key.group(ids)])

    def pull_rows(self, name, ids):
        key = self.keys[name]
        groups = key.group(ids)
        queries = [b"".join(struct.pack(key.id_format, ids[i]) for i in group) for group in groups]
        answers = self._request(key, PULL, [b""] * len(groups), queries)
        rows = np.empty((len(ids), *key.shape), "<f4")
        for group, answer in zip(groups, answers, strict=True):
            rows[group] = np.frombuffer(answer, "<f4").reshape(len(group), *key.shape)
        return rows

    def barrier(self):
        self._arrive(BARRIER)
        self._generation, status, message, _, _ = self._expect(Control.RELEASE)
        assert status == 0, message
        for key in self.keys.values():
            key.pushes = 0

    def close(self):
        self._arrive(CLOSE)
        status, message = self._expect(Control.END)
        assert status == 0, message
        self._tell(Control.GOODBYE)

    def _init(self, name, shape, optimizer, table, first_value):
        query = next(self._queries)
        description = [name, FLOAT32, len(shape), *shape, 0, SYNC, 0, *optimizer, 0, 0, *table]
        self._tell(Control.KEY_INIT, query, *description, 0, 0, 0, 0)
        kind, fields = self._next(self._control)
        assert kind in (Control.KEY_UPLOAD, Control.KEY_FOUND), (kind, fields)
        assert fields[0] == query
        key = self.keys[name] = Key(fields[1:])
        if kind == Control.KEY_UPLOAD:
            self._request(key, INIT, first_value(key))
            self._tell(Control.KEY_STORED, 0, 0, name)

    def _request(self, key, flags, payloads, queries=None):
        """Sends each chunk its payload and its query, and returns those of the answers."""
        key.serial += 1
        has_optimizer = int(bool(flags & PUSH and key.optimizer))
        optimizers = (1, *key.optimizer) if has_optimizer else (0,)
        keys = (1, *key.fields) if flags & INIT else (0,)
        place = (key.serial, self._generation, key.pushes)
        key.pushes += bool(flags & PUSH)

        def send(chunk, announces=False):
            head, payload = (key.id, chunk, *place), payloads[chunk]
            query = queries[chunk] if queries else b""
            piece = PIECE.pack(*head, 1, len(payload), flags, has_optimizer, len(query), 0)
            if announces:
                deferred = flags | DEFERRED
                piece = ANNOUNCEMENT.pack(*head, len(payload), 0, deferred, has_optimizer, 0, 0)
                payload = b""
            partition = (key.first_partition + chunk % key.spread) % len(self._partitions)
            self._send_piece(partition, piece, *optimizers, *keys, query, payload=payload)

        for chunk in range(len(payloads)):
            send(chunk, self.announces and flags & PUSH)
        answers = {}
        while len(answers) < len(payloads):
            for (id, chunk, serial, *_, answer_flags, _, _, _), payload in self._next_answers():
                assert (id, serial) == (key.id, key.serial)
                if answer_flags & INVITED:
                    self.invitations += 1
                    send(chunk)
                elif not answer_flags & (RECEIPT | DEFERRED):
                    answers[chunk] = payload
        return [answers[chunk] for chunk in range(len(payloads))]

    def _arrive(self, collective):
        self._tell(Control.ENTER, collective, 0)
        number, for_good = next(self._sit_outs), int(collective == CLOSE)
        for partition in self._partitions:
            head = (0, partition, 0, self._generation, number)
            self._send_piece(partition, PIECE.pack(*head, 0, 0, SIT_OUT, for_good, 0, 0), 0, 0, b"")
        unanswered = set(self._partitions)
        while unanswered:
            for (_, partition, _, _, version, *_, flags, _, _, _), _ in self._next_answers():
                assert (version, flags) == (number, SIT_OUT)
                unanswered.remove(partition)
        self._tell(Control.ARRIVE)

    def _next_answers(self):
        """The pieces of the next message, each with its bytes."""
        kind, (pieces,), payload = self._next(self._data)
        assert kind == Data.ANSWERS
        for piece in PIECE.iter_unpack(pieces):
            *_, size, flags, _, _, _ = piece
            assert not flags & REFUSED
            yield piece, payload[:size]
            payload = payload[size:]

    def _send_piece(self, partition, piece, *lists, payload=b""):
        batch = struct.pack("<II", partition, 1)
        session = self._partitions[partition]
        self._send(session, Data.REQUESTS, piece, batch, *lists, 0, payload=payload)

    def _send(self, session, kind, *fields, payload=b""):
        session.send([kind, self._job, self.rank, self._incarnation, *fields], payload)

    def _tell(self, kind, *fields):
        numbered = kind > Control.GOODBYE
        self._sent += numbered
        self._scheduler.send([kind, self._sent if numbered else 0, self._taken, *fields])

    def _expect(self, wanted):
        kind, fields = self._next(self._control)
        assert kind == wanted, (kind, fields)
        return fields

    def _next(self, queue):
        """Beats and reads until `queue` has a message."""
        sessions = {s.socket: s for s in (self._scheduler, *self._servers)}
        while not queue:
            if time.monotonic() >= self._next_beat:
                self._tell(Control.BEAT, 0, 0, *IDLE_PULSE)
                self._next_beat = time.monotonic() + HEARTBEAT_US / 1e6
            for socket in zmq.select(list(sessions), [], [], 0.05)[0]:
                if not (message := sessions[socket].receive()):
                    continue
                header, payload = message
                if sessions[socket] is self._scheduler:
                    self._hear(
                        Control(header[0]), header[1], header[3:] + [payload] * bool(payload)
                    )
                else:
                    self._data.append((Data(header[0]), header[4:], payload))
        return queue.popleft()

    def _hear(self, kind, number, fields):
        assert kind != Control.REFUSE, fields
        assert kind != Control.END or fields[0] == 0, fields
        if number == self._taken + 1:
            self._taken = number
            self._control.append((kind, fields))
