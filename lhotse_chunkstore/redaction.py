"""Keeps the passwords and signatures in URLs out of messages, logs and journals."""

import logging
import re

import xxhash

#: A URL's user and password, up to the last "@" before the path. A password may hold a slash, where a port may not.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]*:(?!\d*/)[^\s@]*)@")
#: The rest of a query, which stops before the punctuation of the sentence around it.
_TO_ITS_END = r"""(\S*?)(?=[:,.;)\]'"]*(?:\s|$))"""
#: What leads up to a query, and the query. A URL with a space in it has no clear end, so any "?a=" or "&a=" counts.
_QUERY = re.compile(rf"""(://[^\s?"']*\?|[?&](?=[\w.%-]+=)){_TO_ITS_END}""")

#: The package's one logger.
LOG = logging.getLogger("lhotse_chunkstore")


def redact(text: str) -> str:
    """Returns the text with ``***`` in place of the credentials and the query of each URL in it."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1***", _CREDENTIALS.sub("***@", text))


def journal_name(path: str) -> str:
    """Returns a name that tells a path from others and holds no secret. Journals store it, so it must never change.

    A query may be what picks the object, so its hash stays. A password could be guessed from its hash, and goes.
    """
    if "://" not in path:
        return path
    without_credentials = _CREDENTIALS.sub("", path)
    return _QUERY.sub(lambda url: url[1] + xxhash.xxh3_64_hexdigest(url[2].encode()), without_credentials)


def journal_key(path: str, key: str) -> str:
    """Returns what ``journal_name`` does, for a storage key.

    In ``lilcom_url`` a key is the end of the URL, and so holds its query.
    """
    if "://" in path and "?" in key:
        return journal_name(f"://{key}").removeprefix("://")
    return key


def safe_cause(error: BaseException | None) -> BaseException | None:
    """Returns what to put after ``raise ... from``: the error, or None if its traceback would show a secret."""
    link = error
    while link is not None:
        if redact(str(link)) != str(link):
            return None
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return error


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


LOG.addFilter(_redact_record)
