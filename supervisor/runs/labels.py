"""Marking each line of output with the process that wrote it."""

#: An unfinished line is held back up to this length.
LONGEST_LINE = 4 * 2**20


def labelled(label: bytes, text: bytes) -> bytes:
    """`text` with the label before each of its lines."""
    if not label or not text:
        return text
    return label + text[:-1].replace(b"\n", b"\n" + label) + text[-1:]
