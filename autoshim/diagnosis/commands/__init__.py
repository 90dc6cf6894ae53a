"""The work behind `doctor`, `explain`, `debug` and `run --learn`. Their arguments and output are in `cli`."""
