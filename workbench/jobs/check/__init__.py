"""The verdict, shrinking and diagnosis."""
