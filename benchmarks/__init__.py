"""Not a namespace package, which any installed one of the same name would hide."""
