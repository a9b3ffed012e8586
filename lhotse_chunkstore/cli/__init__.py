"""The ``lhotse-chunkstore`` command: its options and its printing. ``commands/`` does the work."""

import traceback
import warnings
from concurrent.futures import BrokenExecutor
from typing import Any

import click

from ..errors import ChunkStoreError
from ..redaction import redact
from . import info, jobs, tools
from .output import ExitStatus, complain


class _Commands(click.Group):
    """The group of commands, which turns their warnings and errors into messages and exit statuses."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
                return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit, click.Abort):
            raise  # click deals with these, and ends quietly under `| head`
        except (ChunkStoreError, OSError, BrokenExecutor) as error:
            complain(f"Error: {error}")
            ctx.exit(ExitStatus.FAILED.value)
        except MemoryError:
            complain("Error: there is not enough memory. Allow the job more, or use fewer --jobs.")
            ctx.exit(ExitStatus.FAILED.value)
        except Exception:  # a bug. Python's own status for it would mean "finished, and found damage".
            click.echo(redact(traceback.format_exc()), err=True, nl=False)
            ctx.exit(ExitStatus.FAILED.value)
        except KeyboardInterrupt:
            complain("Interrupted.")
            ctx.exit(ExitStatus.INTERRUPTED.value)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="lhotse-chunkstore")
def main() -> None:
    """Extract or move Lhotse features into chunkstore archives, and look after them.

    \b
    Exit status:
      0    all is well
      1    it finished, and found damage or left cuts out
      2    it could not do the job
      3    verify found nothing but an unfinished record at the end of an archive
      130  interrupted
    """


main.add_command(jobs.extract_command)
main.add_command(jobs.migrate_command)
main.add_command(jobs.export_command)
main.add_command(tools.verify_command)
main.add_command(info.info_command)
main.add_command(tools.ls_command)
main.add_command(tools.show_command)
main.add_command(tools.relocate_command)
