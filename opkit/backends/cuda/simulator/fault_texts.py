"""What each kind of fault says. reports.py fills in the braces."""

_USED = "and line {detail_line} uses what came of it."
_GIVE = "Give it a value on every path before it is used."
_ALL_OR_NONE = "Every thread of the block must reach the same barrier, unless it has returned."
_MASK = "Every lane in the mask must make the call: move it out of the branch, or narrow the mask."
_WHOLE_WARP = "All 32 lanes must make the call together: branch or return by whole warps only."
_NEUTRAL = "Keep all 32 lanes in the shuffle, and give the idle ones a neutral value."
_CHECK = "Check the index against the length."
_ALIGN = "A vector type needs an offset that is a multiple of its width."
_OUTSIDE = "{who} {does} {element}, but {extent}."
_ASKEW = "{who} {does} {size} bytes at {element}, whose address is not a multiple of {detail}."

# The runtime's reason: the kind of fault, what happened, and the remedy.
TEXTS = {
    "out-of-bounds": ("out-of-bounds", _OUTSIDE, _CHECK),
    "local": ("out-of-bounds", _OUTSIDE, _CHECK),
    "gap": (
        "out-of-bounds",
        "{who} {does} {element}, which lies between the elements of that view.",
        "Apply the tensor's strides.",
    ),
    "null": (
        "out-of-bounds",
        "{who} {does} through a null pointer.",
        "Pass a tensor, or test the pointer first.",
    ),
    "wild": (
        "out-of-bounds",
        "{who} {does} an address that is in no argument or variable of its own.",
        "Check how the pointer is computed.",
    ),
    "misaligned": ("misaligned", _ASKEW, _ALIGN),
    "local misaligned": ("misaligned", _ASKEW, _ALIGN),
    "uninitialised": (
        "uninitialised",
        "{who} {does} {element}, which nothing has written.",
        "{unwritten}",
    ),
    "unwritten": (
        "uninitialised",
        "{who} reads {element}, which nothing has written, " + _USED,
        _GIVE,
    ),
    "unwritten copy": (
        "uninitialised",
        "{who} uses a copy of a variable that nothing has written.",
        _GIVE,
    ),
    "no return": (
        "uninitialised",
        "{who} leaves a function that should return a value, and finds no `return`.",
        "Return a value on every path.",
    ),
    "race": (
        "race",
        "{who} {does} {element}, and {other} {other_does} it at line {other_line}, "
        "in no fixed order.",
        "{ordering}",
    ),
    "skipped barrier": (
        "divergence",
        "{who} waits at a barrier that {other} went past.",
        _ALL_OR_NONE,
    ),
    "skipped grid barrier": (
        "divergence",
        "{who} waits for the whole grid, but the block of {other} has ended.",
        "Every block must reach each sync() of the grid.",
    ),
    "not cooperative": (
        "crash",
        "{who} waits for the whole grid, but the launch is not cooperative.",
        "Pass cooperative=True, or in a program call cudaLaunchCooperativeKernel.",
    ),
    "other barrier": (
        "divergence",
        "{who} waits at this barrier, but {other} at the one in line {other_line}.",
        _ALL_OR_NONE,
    ),
    "other call": (
        "divergence",
        "{who} comes to this barrier by the call in line {detail_line}, "
        "but {other} by the one in line {other_line}.",
        _ALL_OR_NONE,
    ),
    "other turn": (
        "divergence",
        "{who} and {other} come to this barrier in different turns of a loop.",
        _ALL_OR_NONE,
    ),
    "skipped warp": (
        "divergence",
        "{who} waits for the lanes {detail:#010x}, but {other} went past.",
        _MASK,
    ),
    "other warp": (
        "divergence",
        "{who} waits for the lanes {detail:#010x}, but {other} waits for others "
        "at line {other_line}.",
        _MASK,
    ),
    "not in mask": (
        "divergence",
        "{who} is not in its own mask, {detail:#010x}.",
        "Only the lanes in the mask may make the call.",
    ),
    "absent lane": (
        "divergence",
        "{who} shuffles from lane {other_lane}, which takes no part, " + _USED,
        _NEUTRAL,
    ),
    "deadlock": (
        "divergence",
        "{who} waits for {size} arrivals at a barrier, and {detail} of them can never come.",
        "Every thread that the tile, the barrier or the pipeline counts must arrive.",
    ),
    "extra arrival": (
        "divergence",
        "{who} arrives with a count of {size} at a barrier that expects {detail} more.",
        "Check the count that the barrier was given.",
    ),
    "tile size": (
        "crash",
        "{who} asks for tiles of {size} threads.",
        "A size that is given as an argument must be 1, 2, 4, 8, 16 or 32.",
    ),
    "no barrier": (
        "uninitialised",
        "{who} uses a barrier that its block has not initialised.",
        "Have one thread call init(&barrier, count), and then synchronise the block.",
    ),
    "partial warp": (
        "divergence",
        "{who} comes to this matrix operation, but {other} does not.",
        _WHOLE_WARP,
    ),
    "short warp": (
        "divergence",
        "{who} comes to this matrix operation in a warp of only {size} threads.",
        "The tensor cores need all 32 lanes: make the block's size a multiple of 32.",
    ),
    "other matrix": (
        "divergence",
        "{who} and {other} give this matrix different addresses or leading dimensions.",
        "A warp moves one matrix together: compute its address from the warp's index alone.",
    ),
    "matrix misaligned": (
        "misaligned",
        "{who} {does} a matrix at {element}, whose address is not a multiple of {detail}.",
        "Begin each tile at such an address, and pad the rows to keep it so.",
    ),
    "odd stride": (
        "misaligned",
        "{who} gives a leading dimension of {size}, which is not a multiple of {detail}.",
        "Pad the matrix, or copy the tile to shared memory first.",
    ),
    "short stride": (
        "out-of-bounds",
        "{who} gives a leading dimension of {size}, for rows or columns of {detail} elements.",
        "It counts the elements from one row to the next, or from one column if column-major.",
    ),
    "early read": (
        "race",
        "{who} {does} {element} before the wait for the asynchronous copy that {other} "
        "starts at line {other_line}.",
        "Commit the copy and wait for it first. A thread's wait covers only its own copies, so "
        "put __syncthreads() after it.",
    ),
    "overwritten copy": (
        "race",
        "{who} starts an asynchronous copy to {element}, which is written again before the wait.",
        "Wait for the copy before its destination is used for anything else.",
    ),
    "changed source": (
        "race",
        "{who} starts an asynchronous copy to {element}, whose source changes before the wait.",
        "Wait for the copy before its source is written.",
    ),
    "copy size": (
        "crash",
        "{who} starts an asynchronous copy of {size} bytes, {detail} of them from the source.",
        "It must be of 4, 8 or 16 bytes, and take no more than that from the source.",
    ),
    "odd copy": (
        "misaligned",
        "{who} copies {size} bytes, and has promised a multiple of {detail}.",
        "Give cuda::aligned_size_t an alignment that divides the size.",
    ),
    "not shared": (
        "out-of-bounds",
        "{who} gives an address that is not in shared memory, where only such a one will do.",
        "Check the pointer. For PTX, convert it with __cvta_generic_to_shared, and not by a cast.",
    ),
    "not global": (
        "out-of-bounds",
        "{who} starts an asynchronous copy from an address that is not in global memory.",
        "This kind of copy goes from global memory to shared memory only.",
    ),
    "timeout": (
        "timeout",
        "{who} is still looping after {timeout:g} s.",
        "If the loop does end, pass a larger timeout=. A block cannot wait for a later block.",
    ),
    "too long": (
        "timeout",
        "the launch synchronises more often than the simulator can count.",
        "Launch it on less data.",
    ),
    "division": (
        "crash",
        "{who} divides an integer by zero.",
        "A GPU would go on with an undefined value.",
    ),
    "assert": ("crash", "an assertion failed in {who}.", ""),
    "trap": ("crash", "{who} traps.", ""),
    "stack": ("crash", "{who} overflows its stack.", "Check that the recursion ends."),
    "constant": (
        "crash",
        "{who} {does} {element}, which is constant memory.",
        "Only the host may write to it.",
    ),
    "local atomic": (
        "crash",
        "{who} uses an atomic on a local variable.",
        "Atomics work on global and shared memory only.",
    ),
    "memory": (
        "crash",
        "the simulator ran out of memory for its checks.",
        "Launch it on less data.",
    ),
}
