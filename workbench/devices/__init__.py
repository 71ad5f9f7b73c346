"""Real and fake devices: what each is, and its emulation."""
