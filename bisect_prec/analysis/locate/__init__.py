"""Where the error is: in which batch, from which node on, and from which nodes it comes."""
