"""The error flags that a check kernel writes."""

from enum import IntEnum


class Column(IntEnum):
    """A report has a row for each feature, then one for the whole batch."""

    NEGATIVE_LENGTH = 0
    WRONG_COUNT = 1
    WRONG_TOTAL = 2
    BAD_ID = 3
    BAD_INVERSE = 4
