"""Threads read more archives than the process may have open. The soak runs this file as a program of its own.

Its argument is a manifest whose arrays are all equal. It prints its figures as JSON.
"""

import json
import resource
import sys
import threading

import psutil

from lhotse_chunkstore import Archive

THREADS, DESCRIPTOR_LIMIT = 8, 256


def main(manifest: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
    with open(manifest) as lines:
        features = [json.loads(line)["features"] for line in lines]
    references = [(each["storage_path"], each["storage_key"]) for each in features]
    expected = Archive(references[0][0]).read(references[0][1])
    all_right: list[bool] = []

    def read(number: int) -> None:
        start = number * len(references) // THREADS
        order = references[start:] + references[:start]
        all_right.append(all((Archive(path).read(key) == expected).all() for path, key in order))

    process = psutil.Process()
    before = process.memory_info().rss
    threads = [threading.Thread(target=read, args=[number]) for number in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if sum(all_right) != THREADS:
        raise SystemExit("A thread failed, or read a wrong value.")
    figures = {
        "threads": THREADS,
        "archives": len(references),
        "descriptor_limit": DESCRIPTOR_LIMIT,
        "growth_mb": (process.memory_info().rss - before) / 1e6,
        "descriptors": process.num_fds(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
