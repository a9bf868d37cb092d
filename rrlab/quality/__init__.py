"""The quality guarantee: the budget, and the tests of a policy's quality loss against it."""
