-- Times are milliseconds since the Unix epoch. `seq` numbers every accepted message, and never repeats.
-- Every row that says where a message goes has a checksum, so that damage cannot send it elsewhere.

-- The messages of one commit, stored once for all their destinations. The layout is in record.rs.
CREATE TABLE runs (first INTEGER PRIMARY KEY, data BLOB NOT NULL) STRICT;

-- One Route's way to one destination.
CREATE TABLE lanes (
    id INTEGER PRIMARY KEY, route TEXT NOT NULL, destination TEXT NOT NULL, copy INTEGER NOT NULL,
    checksum INTEGER NOT NULL
) STRICT;

-- Which messages of a run are still open in one lane at one priority. The engine holds the front of
-- each lane in memory; only the rest is `paged` and indexed, so a queue that keeps up writes no index.
CREATE TABLE segments (
    run INTEGER, lane INTEGER, rank INTEGER, paged INTEGER NOT NULL, queued INTEGER NOT NULL,
    expires INTEGER NOT NULL, count INTEGER NOT NULL, bytes INTEGER NOT NULL, open BLOB NOT NULL,
    PRIMARY KEY (run, lane, rank)
) STRICT, WITHOUT ROWID;
CREATE INDEX segments_in_order ON segments (lane, rank, run) WHERE paged;
CREATE INDEX segments_by_expiry ON segments (expires) WHERE paged;

-- A copy of each message that a retry or a dead letter needs, so that it does not pin its run.
CREATE TABLE kept (
    seq INTEGER PRIMARY KEY, id BLOB NOT NULL, source TEXT NOT NULL, kind TEXT NOT NULL,
    size INTEGER NOT NULL, received INTEGER NOT NULL, record BLOB NOT NULL
) STRICT;

-- Deliveries that failed or were replayed. `due` is null while one is leased.
CREATE TABLE retries (
    lane INTEGER, seq INTEGER, rank INTEGER NOT NULL, attempts INTEGER NOT NULL, due INTEGER,
    queued INTEGER NOT NULL, updated INTEGER NOT NULL, expires INTEGER NOT NULL, bytes INTEGER NOT NULL,
    detail TEXT NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (lane, seq)
) STRICT, WITHOUT ROWID;
CREATE INDEX retries_by_message ON retries (seq);
CREATE INDEX retries_by_due ON retries (lane, rank, due, seq) WHERE due IS NOT NULL;
CREATE INDEX retries_by_expiry ON retries (expires) WHERE due IS NOT NULL;
CREATE INDEX retries_failed ON retries (lane, seq) WHERE attempts > 0;

-- Dead letters and expired deliveries, oldest first.
CREATE TABLE letters (
    id INTEGER PRIMARY KEY AUTOINCREMENT, lane INTEGER NOT NULL, seq INTEGER NOT NULL,
    rank INTEGER NOT NULL, attempts INTEGER NOT NULL, reason TEXT NOT NULL, detail TEXT NOT NULL,
    ended INTEGER NOT NULL, bytes INTEGER NOT NULL, checksum INTEGER NOT NULL
) STRICT;
CREATE INDEX letters_by_message ON letters (seq);
CREATE INDEX letters_to_shed ON letters (id) WHERE reason IN ('QUEUE_FULL', 'TTL_EXPIRED');

-- Attachments by SHA-256, and the messages that carry each.
CREATE TABLE attachments (hash BLOB NOT NULL UNIQUE, data BLOB NOT NULL) STRICT;
CREATE TABLE attached (seq INTEGER, hash BLOB, PRIMARY KEY (seq, hash)) STRICT, WITHOUT ROWID;
CREATE INDEX attached_by_hash ON attached (hash);

-- The duplicate keys of each commit. They are read only at start, into an index in memory.
CREATE TABLE key_log (position INTEGER PRIMARY KEY, entries BLOB NOT NULL) STRICT;

-- What a link producer was answered, until it shows that it heard.
CREATE TABLE answers (
    producer BLOB, batch INTEGER, at INTEGER NOT NULL, outcomes BLOB NOT NULL, PRIMARY KEY (producer, batch)
) STRICT, WITHOUT ROWID;

CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;
