"""Measuring and reporting are separate steps, with a saved result between them.

- ``speed``, ``migration``, ``soak`` and ``precision`` measure, with ``harness`` and ``corpus``, and return plain data.
- ``results`` saves and loads that data.
- ``report`` turns it into Markdown through ``templates/``, and ``charts`` into pictures.
- ``docs`` puts both into the README and docs/.
"""
