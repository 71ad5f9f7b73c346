"""What each job found, as plain data. `api` adds the ways to show it."""
