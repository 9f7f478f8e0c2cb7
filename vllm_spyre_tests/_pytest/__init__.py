"""pytest's hooks and fixtures. They read tests and options, and leave the work to the session."""
