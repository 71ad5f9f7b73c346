"""Real and fake devices, as a job sees them."""
