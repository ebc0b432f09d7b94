"""Ray actors: thin shells around the plain classes of the other packages."""
