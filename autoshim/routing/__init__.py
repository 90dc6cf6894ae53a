"""The path of a call from its hook: a cached `plan`, the `router` and its `routes`, and then the ledger."""
