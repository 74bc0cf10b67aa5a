"""Results that are not ready yet, and the prompts that wait for them."""
