"""Where jobs run: a warm process for each target."""
