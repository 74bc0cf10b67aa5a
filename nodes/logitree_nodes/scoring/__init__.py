"""The scoring rules, and the summaries of logits that they read. There is no I/O here."""
