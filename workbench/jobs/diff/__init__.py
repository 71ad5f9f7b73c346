"""Where one case's output is wrong."""
