"""The journal's tables, as the steps that made them. A released step never changes: add another."""

import re
import sqlite3

from ..redaction import journal_key, journal_name
from .job import JobError

#: The script at position N brings a journal from version N to the next.
_UPGRADES = [
    """
    CREATE TABLE sources (
        id INTEGER PRIMARY KEY, type TEXT, path TEXT, witness TEXT DEFAULT '', witness_values INTEGER DEFAULT -1,
        UNIQUE (type, path));
    CREATE TABLE copies (
        source INTEGER, key TEXT, variant TEXT, stamp TEXT, archive TEXT, new_key TEXT, lossless INTEGER,
        PRIMARY KEY (source, key, variant)) WITHOUT ROWID;
    CREATE TABLE archives (name TEXT PRIMARY KEY, size INTEGER, last_key TEXT) WITHOUT ROWID;
    CREATE TABLE unfinished_runs (run TEXT);
    """,
    """
    ALTER TABLE copies ADD COLUMN links TEXT;
    ALTER TABLE copies ADD COLUMN descriptions TEXT DEFAULT '';
    ALTER TABLE unfinished_runs ADD COLUMN host TEXT;
    ALTER TABLE unfinished_runs ADD COLUMN pid INTEGER;
    CREATE TABLE strays (name TEXT, archive TEXT, key TEXT, PRIMARY KEY (name, archive, key)) WITHOUT ROWID;
    CREATE TABLE outputs (output TEXT PRIMARY KEY, input TEXT, stamp TEXT) WITHOUT ROWID;
    """,
    # `arrays` replaces `copies`. Version 1 recorded no links, and only HDF5 files can have any.
    """
    CREATE TABLE settings (id INTEGER PRIMARY KEY, job TEXT, text TEXT, UNIQUE (job, text));
    CREATE TABLE arrays (
        source INTEGER, key TEXT, settings INTEGER, start INTEGER, stop INTEGER,
        storage_type TEXT, file TEXT, new_key TEXT, stamp TEXT, links TEXT, descriptions TEXT,
        PRIMARY KEY (source, key, settings, start, stop)) WITHOUT ROWID;
    INSERT INTO settings (job, text) SELECT DISTINCT 'migrate', variant FROM copies;
    INSERT INTO arrays
        SELECT source, key, settings.id, 0, 0x7FFFFFFFFFFFFFFF,
            CASE WHEN lossless THEN 'chunkstore_lossless' ELSE 'chunkstore' END, archive, new_key, stamp,
            CASE WHEN type IN ('lilcom_hdf5', 'chunked_lilcom_hdf5', 'numpy_hdf5') THEN links ELSE '' END, descriptions
        FROM copies JOIN sources ON sources.id = source JOIN settings ON text = variant;
    DROP TABLE copies;
    """,
    # URLs lose their secrets, and the settings of a custom extractor lose the digest of its attributes.
    """
    UPDATE OR REPLACE arrays SET key = journal_key('://', key)
        WHERE key LIKE '%?%' AND source IN (SELECT id FROM sources WHERE path LIKE '%://%');
    UPDATE OR REPLACE sources SET path = journal_name(path) WHERE path LIKE '%://%';
    UPDATE settings SET text = without_digest(text)
        WHERE id IN (SELECT max(id) FROM settings GROUP BY job, without_digest(text));
    """,
]
_DIGEST = re.compile(r'(custom_extractor\\": \\"\S+) [0-9a-f]{16}')


def upgrade(database: sqlite3.Connection, path: str) -> None:
    """Brings a journal, or a new file, to the latest version. It happens whole or not at all."""
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > len(_UPGRADES):
        raise JobError(f"{path}: a later release wrote it. Upgrade lhotse-chunkstore.")
    if steps := "".join(_UPGRADES[version:]):
        database.create_function("journal_name", 1, journal_name)
        database.create_function("journal_key", 2, journal_key)
        database.create_function("without_digest", 1, lambda text: _DIGEST.sub(r"\1", text))
        database.executescript(f"BEGIN; {steps} PRAGMA user_version = {len(_UPGRADES)}; COMMIT;")
        if database.execute("SELECT 1 FROM sources WHERE path LIKE '%://%' LIMIT 1").fetchone():
            database.execute("VACUUM")  # or the secrets would stay in the file's free pages
