"""The toolkit, and how its compiler is called and checked."""
