"""Tables, CSV and HTML, for every command that reports results."""
