"""Writing the narrowest rules that mend a failed call."""
