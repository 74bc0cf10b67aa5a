"""How well a document answers a query."""
