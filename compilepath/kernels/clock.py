"""What a sweep needs to skip the lines of a table that have come to rest. `Clock` in lines.h has the same fields."""

from compilepath.kernels.formula import MAX_STATES

LINE = 16  # the elements that are stepped together, and that come to rest together
HALF_SPACING = 2.0**-25  # a float32 that gains less than this share of itself stays as it is

# A clock is a float64 tensor. The host sets these for the coming step:
IS_ON = 0  # otherwise the sweep moves every line and leaves its state current
SHRINK = 1  # of a weight at rest
HEADROOM = 2  # the most that the learning rate may grow by
STEP_DECAYS = 3  # of each state
# The device counts the steps since all state was current, as only it may know whether a batch was valid.
STEPS = STEP_DECAYS + MAX_STATES
# For each of those steps, by how much each state that was written then has shrunk since.
DECAYS = STEPS + 1

# Each line notes the step that last wrote its state. Outside C++, which has a bitmap, it adds this while it rests.
AT_REST = 1 << 14

# In C++, a thread takes this many lines at a time, and packs the state of some. See `Pack` in resting.h.
TASK_LINES = 16384  # with 4096, a sweep of a twentieth of the lines took a third longer on Zen 5
PACKED_LINES = 2047  # with their count, the entries fill whole cache lines


def pack_words(states: int) -> int:
    return 1 + PACKED_LINES * (1 + max(states, 1) * LINE)
