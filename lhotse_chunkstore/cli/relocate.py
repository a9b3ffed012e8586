import click

from ..jobs.corpus import Corpus
from ..tools.relocate import Move, Moves, relocate
from . import options
from .output import say


@click.command("relocate")
@click.argument("source", metavar="INPUT")
@click.argument("output")
@click.option("--from", "old", metavar="PREFIX", help="The arrays' old folder or URL; '.' for all relative paths.")
@click.option("--to", "new", metavar="PREFIX", help="Their new folder or URL.")
@click.option("--audio-from", metavar="PREFIX", help="The audio's old folder or URL.")
@click.option("--audio-to", metavar="PREFIX", help="Its new folder or URL.")
@click.option("--no-check", is_flag=True, help="Do not look for the files, as when they are on another machine.")
@options.jobs
@options.overwrite
@options.quiet
def command(
    source: str,
    output: str,
    old: str | None,
    new: str | None,
    audio_from: str | None,
    audio_to: str | None,
    no_check: bool,
    jobs: int,
    overwrite: bool,
    quiet: bool,
) -> None:
    """Rewrite paths after arrays or audio have moved.

    INPUT and OUTPUT are manifests, or folders of them. A manifest is written only if each moved
    array and audio file is found at its new path. No other file is copied or moved.

    \b
    Example:
      lhotse-chunkstore relocate cuts.jsonl.gz moved.jsonl.gz --from data/fbank --to /ssd/fbank
    """
    if (old is None) != (new is None) or (audio_from is None) != (audio_to is None) or old is audio_from is None:
        raise click.UsageError("Give --from with --to, or --audio-from with --audio-to, or all four.")
    moves = Moves(_move(old, new), _move(audio_from, audio_to))
    corpus = Corpus(source, output)
    done = relocate(corpus, moves, not no_check, overwrite, jobs, not quiet)
    changes = [f"{done.moved_arrays:,} of {done.arrays:,} storage paths"] if moves.arrays else []
    changes += [f"{done.moved_audio:,} of {done.audio:,} audio paths"] if moves.audio else []
    say(f"Wrote {output}: {' and '.join(changes)} changed.")
    if corpus.is_tree:
        others = sum(1 for _ in corpus.other_files())
        say(f"It has the {done.manifests:,} manifests. The {others:,} other files stay in {source}.")


def _move(old: str | None, new: str | None) -> Move | None:
    return None if old is None or new is None else Move(old, new)
