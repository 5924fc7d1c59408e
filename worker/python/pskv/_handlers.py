"""Whether the code that is handling an exception will pass it on, as `finally` and `with` do.

sys.exc_info says the same there as in an `except` that swallows the exception, so this reads the
handler's instructions.
"""

from __future__ import annotations

import dis
from types import TracebackType

_UNCONDITIONAL_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_BARE_RAISE = ("RAISE_VARARGS", 0)


def will_pass_on(trace: TracebackType) -> bool:
    """True if every way onward from the handler's current instruction raises the exception again.

    `trace` is from sys.exc_info, and so begins at the handler's frame.
    """
    frame = trace.tb_frame
    code = list(dis.get_instructions(frame.f_code))
    index_at = {instruction.offset: index for index, instruction in enumerate(code)}
    ahead, seen = [sum(offset <= frame.f_lasti for offset in index_at) - 1], set()
    while ahead:
        index = ahead.pop()
        if index in seen:
            continue
        seen.add(index)
        if not 0 <= index < len(code):
            return False
        instruction = code[index]
        name = instruction.opname
        if name in ("RERAISE", "WITH_EXCEPT_START") or (name, instruction.arg) == _BARE_RAISE:
            continue
        if name in ("POP_EXCEPT", "RAISE_VARARGS") or name.startswith("RETURN"):
            return False
        if "JUMP" in name or name == "FOR_ITER":
            ahead.append(index_at[instruction.argval])
        if not name.startswith(_UNCONDITIONAL_JUMPS):
            ahead.append(index + 1)
    return True
