"""One trainer a file. `registry` lists the built-in ones."""
