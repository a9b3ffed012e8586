"""The last pass, which writes the manifests, and the guard on what they would replace."""

import contextlib
import functools
import os
from collections.abc import Iterator
from itertools import islice

from ..errors import ManifestError
from ..manifests.corpus import ManifestPair
from ..manifests.items import Entry
from ..manifests.references import array_references
from ..manifests.writer import OutputGuard, could_come_from, replacing, write_texts
from ..progress import ProgressBar, progress_bar
from ..storage.locations import locate
from .job import CARRY_ON, Job, JobError, Options
from .journal import Journal
from .pages import Page, PageToRewrite, RewrittenPage, rewrite_page
from .run import Run

#: A length in bytes that no line of a companion file reaches.
_LONGEST_LINE = 1 << 14


def check_replaceable(
    job: Job, manifests: ManifestPair, folder: str, options: Options, journal: Journal | None
) -> None:
    """Raises, before any work, if the job may not replace what is at its outputs. ``folder`` is a real path."""

    @functools.lru_cache(256)
    def is_in_folder(path: str) -> bool:
        return locate(os.path.dirname(path)).canonical() == folder

    def could_become(old: Entry, new: Entry) -> bool:
        """Returns whether this job could turn the one cut into the other, by the paths that they refer to."""
        before = {each.path_text for each in array_references(old.item)}
        after = {each.path_text for each in array_references(new.item)}
        if old.item == new.item or not after:
            return after == before
        may_stay = any(map(is_in_folder, before))  # an archive that is in the folder already is not copied
        return any(is_in_folder(path) and (may_stay or job.files.mark in os.path.basename(path)) for path in after)

    output = _guard(manifests.output, job, manifests, folder, options, journal)
    output.check_before(lambda: could_come_from(output.path, job.entries(manifests), options.skip_errors, could_become))
    if companion := job.companion(manifests):
        _guard(companion, job, manifests, folder, options, journal).check_before(lambda: _has_mark(companion, job))


def _has_mark(path: str, job: Job) -> bool:
    with open(path, "rb") as file:
        return job.files.mark.encode() in file.readline(_LONGEST_LINE)


def _guard(
    path: str, job: Job, manifests: ManifestPair, folder: str, options: Options, journal: Journal | None
) -> OutputGuard:
    name = job.input_name(manifests)
    is_empty = os.path.exists(path) and next(job.read(manifests), None) is None  # such an input would only destroy it
    origin = None if is_empty else [job.settings.job, name, folder]
    if journal is None:
        return OutputGuard(path, origin, options.overwrite)
    return OutputGuard(path, origin, options.overwrite, functools.partial(journal.has_output, path, name))


def write_outputs(run: Run) -> None:
    """Reads the manifests again, and writes each with its new references, and with its companion."""
    with (
        progress_bar("Writing", " cuts", run.options.progress, total=run.totals.cuts) as bar,
        contextlib.closing(run.edit(rewrite_page, _pages(run))) as rewritten,
    ):
        for position, manifests in enumerate(run.manifests):
            name = run.job.input_name(manifests)
            output = _guard(manifests.output, run.job, manifests, run.folder, run.options, run.journal)
            if not _write_output(run, output, position, islice(rewritten, run.work.count_pages(position)), bar):
                run.totals.unwritten_manifests += 1
                continue
            run.journal.add_output(output.path, name, output.content)
            path = run.job.companion(manifests)
            if path and (lines := run.job.companion_lines(os.path.exists(path))) is not None:
                companion = _guard(path, run.job, manifests, run.folder, run.options, run.journal)
                with replacing(path, companion) as write:
                    for line in lines:
                        write(line)
                run.journal.add_output(path, name, companion.content)


def _pages(run: Run) -> Iterator[PageToRewrite]:
    """Yields the pages of all the inputs, each with its cuts' outcomes. Raises if one is not as it was."""
    for position, manifests in enumerate(run.manifests):
        cuts, first_position, pages = run.job.read(manifests), 0, run.work.count_pages(position)
        for number, (digest, outcomes) in enumerate(run.work.pages(position), 1):
            page = Page(run.job.editor, position, first_position, list(islice(cuts, len(outcomes))))
            if page.digest() != digest or (number == pages and next(cuts, None)):
                raise ManifestError(f"{manifests.input}: it changed during the {run.job.wording.noun}. {CARRY_ON}")
            yield PageToRewrite(page, outcomes, manifests.output)
            first_position += len(outcomes)


def _write_output(
    run: Run, output: OutputGuard, position: int, pages: Iterator[RewrittenPage], bar: ProgressBar
) -> bool:
    """Writes one manifest, and its list of skipped cuts. Returns False for one of several that has no cut left."""
    manifests = run.manifests[position]
    skipped_list = manifests.output + ".skipped.txt"
    cuts = kept = 0
    first_message = write_message = None
    with contextlib.ExitStack() as stack:
        add = stack.enter_context(write_texts(output, unless_empty=run.work.has_cuts(position)))
        for page in pages:
            for line, problem in page.skipped:
                message = run.skip(line, problem)
                first_message = first_message or message
                write_message = write_message or stack.enter_context(replacing(skipped_list))
                write_message(f"{message}\n".encode(errors="backslashreplace"))
            for remark in page.remarks:
                run.job.take_remark(remark)
            add(page.texts)
            kept += len(page.texts)
            cuts += len(page.texts) + len(page.skipped)
            bar.update(len(page.texts) + len(page.skipped))
        if cuts and not kept and len(run.manifests) == 1:
            none_can = "its only cut cannot" if cuts == 1 else f"none of its {cuts:,} cuts can"
            raise JobError(
                f"{manifests.input}: {none_can} be {run.job.wording.participle}, so "
                f"{manifests.output} was not written. The first: {first_message}"
            )
    if kept < cuts:
        run.totals.incomplete_manifests += 1
        run.totals.skipped_list = run.totals.skipped_list or skipped_list
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(skipped_list)
    return kept > 0 or not cuts
