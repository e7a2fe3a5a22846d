"""Which operators the changes of a tree can affect, and why. When in doubt, an operator is affected."""
