"""Jobs, options, specs and every decision about them. No I/O."""
