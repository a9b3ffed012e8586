"""``ls``: lists the records of an archive, or those that a manifest refers to, from their headers alone."""

from collections.abc import Callable

from ..archive.contents import Archive, LaterRecord, Record, records_and_gaps
from ..manifests.formats import format_of
from ..plurals import counted
from .findings import grouped_findings
from .inputs import Input, Inputs
from .survey import OnRecord, survey


class Listing:
    """One run of ``ls``. Making it fails for a file that is no archive, so that nothing has been printed by then.

    ``complain`` is given a line about anything that cannot be listed.
    """

    def __init__(self, path: str, complain: Callable[[str], None]) -> None:
        self._is_manifest = format_of(path) is not None
        self._path = path if self._is_manifest else Archive(path).path
        self._complain = complain

    def run(self, on_record: OnRecord) -> bool:
        """Gives each record to ``on_record``, and returns whether nothing was found wrong.

        An unfinished record, or an array in another backend, gets a complaint and is nothing wrong.
        """
        return self._list_manifest(on_record) if self._is_manifest else self._list_archive(on_record)

    def _list_archive(self, on_record: OnRecord) -> bool:
        complete = True
        for stretch in records_and_gaps(self._path):
            if isinstance(stretch, Record):
                on_record(stretch, None)
            elif isinstance(stretch, LaterRecord):
                complete = False
                self._complain(str(stretch.error))
            else:
                complete &= stretch.unfinished
                state = "an unfinished record" if stretch.unfinished else "damaged"
                problem = counted(stretch.size, f"byte[s] at byte {stretch.offset} [is|are] {state}")
                self._complain(f"{self._path}: {problem}. Run `lhotse-chunkstore verify`.")
        return complete

    def _list_manifest(self, on_record: OnRecord) -> bool:
        with grouped_findings(self._complain) as on_finding:
            summary, complete = survey(Inputs(manifests=[Input(self._path)]), on_record, on_finding)
        if summary.other_arrays:
            self._complain(
                counted(summary.other_arrays, "array[s] in [another backend was|other backends were] not listed.")
            )
        return complete
