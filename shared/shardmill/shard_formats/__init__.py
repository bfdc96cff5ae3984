"""The files of each layout: their names, their bytes, and how they are parsed.

The writers, the checks and the reader all go through these modules, which need only numpy.
"""


class Malformed(Exception):
    """The message continues a sentence that starts with the file's name."""
