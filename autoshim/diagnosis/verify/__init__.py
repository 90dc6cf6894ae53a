"""Finding silently wrong results, by repeating each device op on the CPU."""
