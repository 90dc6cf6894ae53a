"""The message that C++ code writes to stderr before it aborts."""

from __future__ import annotations

import re

# c10/util/Logging.cpp starts a line with "[", the severity, month * 100 + day without padding, the time, file:line and
# "] ". Under torch.distributed "[rank0]:" comes first. Older releases write no date or time.
_FATAL_LOG = r".*?\[F(?:\d{3,4} [\d:.]+)? .*?:\d+\] "
# An uncaught exception, in the words of libstdc++ and of libc++.
_TERMINATE = r"terminate called.*\n\s*what\(\):\s*|.*terminating (?:due to|with) uncaught exception of type \S+: "
_MESSAGE = re.compile(rf"^(?:{_FATAL_LOG}|{_TERMINATE})(.*)", re.MULTILINE)


def fatal_message(stderr: str) -> str:
    """The last fatal C++ message in `stderr`, or "". Its time stamp is removed, so equal crashes have equal text."""
    return "".join(_MESSAGE.findall(stderr)[-1:]).strip()
