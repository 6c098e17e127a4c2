"""A package, so that the stack which these tests share ends with them."""
