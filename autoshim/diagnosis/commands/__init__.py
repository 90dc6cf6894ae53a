"""The work behind `doctor`, `explain`, `debug` and `run --learn`. Their argument parsers are in `cli`."""
