"""The cost report. The ledger counts, a `Report` is the counts as data, and the terminal and HTML only draw it."""
