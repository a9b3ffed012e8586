"""The sizes and delays that tests change, so that small data takes the paths of large data, and quickly.

This is the one place that knows where each is kept. A test takes the ``tune`` fixture, as in ``tune(task_arrays=4)``.
A program that a test starts calls ``tune`` from here.
"""

import importlib
import time

#: For each name, the module and its constant.
CONSTANTS = {
    "task_arrays": "jobs.job.TASK_ARRAYS",
    "archive_size": "jobs.worker.ARCHIVE_SIZE",
    "lock_handover_seconds": "jobs.recovery._HANDOVER_SECONDS",
    "page_cuts": "jobs.pages._PAGE_CUTS",
    "page_size": "jobs.pages._PAGE_SIZE",
    "longest_task": "jobs.dispatch._LONGEST_TASK",
    "task_cuts": "commands.extract.job._TASK_CUTS",
    "task_seconds": "commands.extract.job._TASK_SECONDS",
    "task_batches": "commands.extract.job._TASK_BATCHES",
    "open_sources": "commands.extract.audio.sources._MOST_OPEN",
    "warning_seconds": "loader.monitor._WARNING_SECONDS",
    "recent_reads": "loader.monitor._RECENT_READS",
    "groups_in_advance": "features.proof._GROUPS_IN_ADVANCE",
    "longest_whole_span_seconds": "features.computation._LONGEST_WHOLE_SPAN_SECONDS",
    "hdf5_reads_per_opening": "backends.hdf5._READS_PER_OPENING",
    "hdf5_opening_bytes_per_read": "backends.hdf5._OPENING_BYTES_PER_READ",
    "resampler_bytes": "plugin.lhotse_internals._MOST_RESAMPLER_BYTES",
    "manifest_block": "manifests.reader._BLOCK",
    "recent_arrays": "archive.writer.RECENT_ARRAYS",
    "staging_memory": "archive.writer._MEMORY_LIMIT",
    "write_size": "archive.writer._WRITE_SIZE",
    "reversed_group": "archive.contents._REVERSED_GROUP",
    "retry_delays": "storage.remote.RETRY_DELAYS",
    "request_seconds": "storage.remote.REQUEST_SECONDS",
    "upload_stages": "storage.remote.STAGES",
    "parts_per_stage": "storage.remote.PARTS_PER_STAGE",
    "outage_seconds": "storage.outages.BUDGET_SECONDS",
    "long_wait_seconds": "storage.fetch._LONG_WAIT_SECONDS",
    "largest_gap": "storage.fetch._LARGEST_GAP",
    "largest_joined": "storage.fetch._LARGEST_JOINED",
    "most_in_flight": "storage.fetch.MOST_IN_FLIGHT",
    "table_buckets": "storage.disk_table._BUCKETS",
}
#: For each name, the function that is to wait first. The value is a number of seconds, or a function that waits.
DELAYS = {
    "delay_per_array": "jobs.worker._make_array",
}


def tune(assign=setattr, **values):
    """Sets each value with ``assign``. A name that the package no longer has is an error."""
    for name, value in values.items():
        path, _, attribute = (CONSTANTS | DELAYS)[name].rpartition(".")
        module = importlib.import_module(f"lhotse_chunkstore.{path}")
        before = getattr(module, attribute)
        assign(module, attribute, delayed(before, value) if name in DELAYS else value)


def delayed(function, delay):
    def after_the_delay(*arguments):
        if callable(delay):
            delay()
        else:
            time.sleep(delay)
        return function(*arguments)

    return after_the_delay
