"""Batches for recipes: the dataset, the input strategy with its fallback to the audio, and ``collate_custom_field``.

``dataset`` puts the strategy and ``spec_augment`` in the place of Lhotse's.

``strategy`` plans a batch, and has ``batch`` fill its slots, in an array from ``memory``. ``mix`` mixes log-mel tracks,
and ``monitor`` counts where each track came from. ``fields`` makes a batch of a custom field, of which ``field_reads``
reads each cut's part. These words are used here:

- A *slot* is the part of a batch that holds one cut: frames by bins, with its padding.
- A *track* is a cut with features or audio of its own: a plain cut, or one inside a mix. Tracks are what is counted.
- The *fallback* computes a track's features from its audio.
- A *kind* of features is their type, width, frame shift and sampling rate, and the settings that ``extract``
  saved for them, if it did. A *group* is one kind in a file and its neighbours.
"""
