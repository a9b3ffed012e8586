"""The input strategy for recipes: fast batches, with a fallback to the audio.

``strategy`` plans a batch, and has ``batch`` fill its slots, in an array from ``memory``. ``mix`` mixes log-mel tracks,
and ``monitor`` counts where each track came from. These words are used here:

- A *slot* is the part of a batch that holds one cut: frames by bins, with its padding.
- A *track* is a cut with features or audio of its own: a plain cut, or one inside a mix. Tracks are what is counted.
- The *fallback* computes a track's features from its audio.
- A *kind* of features is their type, width, frame shift and sampling rate, and the settings that ``extract``
  saved for them, if it did. A *group* is one kind in a file and its neighbours.
"""
