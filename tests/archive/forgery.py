"""Archives with valid checksums over any content, built from docs/internals/format.md and not from our writer."""

import itertools
import struct

import google_crc32c

TAG = 0x0123456789ABCDEF


def checked(data, seed=b""):
    return data + struct.pack("<I", google_crc32c.value(seed + data))


def descriptor(shape, chunk_rows, dtype=b"<f4", codec=1):
    return struct.pack(f"<4sBbBI{len(shape)}Q", dtype, codec, -5, len(shape), chunk_rows, *shape)


def forge(path, descriptor, chunks, rows, kind=1, flags=0):
    """``chunks`` end with four bytes for their checksums. Returns the key."""
    chunks = [checked(chunk[:-4], struct.pack("<QQ", TAG, number)) for number, chunk in enumerate(chunks)]
    index = b"".join(end.to_bytes(5, "little") for end in itertools.accumulate(map(len, chunks), initial=0))
    body = descriptor + index + b"".join(chunks)
    size = 40 + len(body) + 8
    fields = b"\xf5REC", kind, flags, len(descriptor), 16, size, TAG, google_crc32c.value(descriptor)
    with open(path, "wb") as file:
        file.write(checked(b"\x89LCS\r\n\x1a\n\1\0\0\0") + checked(struct.pack("<4sBBHQQQI", *fields)))
        file.write(body + struct.pack("<Q", size))
    return f"10-{size:x}-{rows % 2**36:x}-{TAG:016x}"
