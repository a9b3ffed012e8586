"""``python -m lhotse_chunkstore``, which is the same as the ``lhotse-chunkstore`` command."""

from .cli import main

if __name__ == "__main__":
    main()
